from tests.support.fuzzing import assert_survives


def test_a_short_seeded_fuzz_finds_only_rejections(tmp_path):
    assert_survives("tests.checkpoints.fuzz", 30_000, tmp_path)
