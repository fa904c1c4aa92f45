"""`fedbeam compile query.toml`."""

import pytest

from fedbeam.compiler import compile_query
from fedbeam.protos import plan_pb2 as pb
from tests.support.analytics import CASES, COUNTS, private, rows, run_query, words

QUERY = """\
collection = "app:/events"
min_contributors = 10

[keys]
country = "string"

[sums]
clicks = { type = "int64", max = 20 }

[privacy]
epsilon = 1.0
delta = 1e-6
max_groups = 3
domain = { country = ["de", "fr"] }
"""


def test_the_client_phase_is_the_one_that_the_reference_builder_writes():
    theirs = pb.Plan.FromString((CASES / "dp_closed_noisy" / "plan.pb").read_bytes())
    expected = theirs.phase[0].client_phase
    for name, vector in expected.example_query_spec.example_queries[0].output_vector_specs.items():
        vector.vector_name = name
    columns = {"keys": {"key": "string"}, "sums": {"count": "int64", "signed": "float64"}}

    assert compile_query(COUNTS | columns).plan.phase[0].client_phase == expected


def test_a_file_from_notepad_compiles_to_the_same_bytes(tmp_path, cli):
    for name, text in {"a.toml": QUERY, "b.TOML": "\ufeff" + QUERY.replace("\n", "\r\n")}.items():
        (tmp_path / name).write_bytes(text.encode())
        assert cli("compile", tmp_path / name, "--out", tmp_path / name[0]).status == 0

    for name in ("plan.pb", "initial.ckpt"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('collection = "app:/events"', "", "collection is missing. Give"),
        ("= 10", "= 0", "min_contributors is 0. Give a whole number"),
        ("= 10", "= true", "min_contributors is True"),
        ("[privacy]", "[privacy]\nmin_contributors = 3", "Move it above"),
        ('"string"', '"text"', "keys.country is 'text'. Give one of \"string\""),
        ('"int64"', '"string"', "sums.clicks.type is 'string'"),
        ("clicks", "country", "sums.country is also among the keys"),
        (", max = 20", "", "sums.clicks.max is missing"),
        ("max = 20", "max = 2.5", "sums.clicks.max is 2.5"),
        ("max = 20", "maks = 20", "sums.clicks.maks is unknown"),
        ("epsilon", "epsilom", "privacy.epsilom is unknown. Did you mean epsilon?"),
        ("1.0", "nan", "privacy.epsilon is nan"),
        ("1.0", '"1"', "privacy.epsilon is '1'"),
        ("1e-6", "1", "privacy.delta is 1"),
        ("max_groups = 3", "", "privacy.max_groups is missing"),
        ('"fr"', '"de"', "privacy.domain.country lists a value twice"),
        ('"fr"', "7", "privacy.domain.country holds 7"),
        ('"de", "fr"', "", "privacy.domain.country is []"),
        ("{ country", "{ county", "Did you mean country?"),
        ('"string"', "string", "line 5"),
    ],
)
def test_a_mistake_gets_its_key_and_nothing_is_written(tmp_path, cli, old, new, message):
    (tmp_path / "query.toml").write_text(QUERY.replace(old, new))

    done = cli("compile", tmp_path / "query.toml", "--out", tmp_path / "out")

    assert done.status == 2
    assert message in done.err and "query.toml" in done.err
    assert not (tmp_path / "out").exists()


def test_a_query_needs_a_minimum_or_privacy():
    with pytest.raises(ValueError, match=r"min_contributors is missing.*\[privacy\]"):
        compile_query(COUNTS | {"min_contributors": None})


def test_a_bound_holds_without_privacy_and_adds_no_noise(tmp_path):
    query = COUNTS | {"sums": {"count": {"type": "int64", "max": 5}, "free": "int32"}}
    report = b"word,count,free\na,9,-2000000000\na,9,-2000000000\n"

    done = run_query(tmp_path, [report], query)

    assert rows(tmp_path) == [(b"a", 5, -4_000_000_000)]
    assert not done.commit.config.task.noise


@pytest.mark.parametrize("name", ["epsilon", "7", "a/b"])
def test_a_key_with_a_domain_may_have_any_name(tmp_path, name):
    query = private(epsilon=1e20, domain={name: ["a", "b"]}) | {"keys": {name: "string"}}

    run_query(tmp_path, [dict(zip([name, "count"], words(a=1).values(), strict=True))], query)

    assert rows(tmp_path) == [(b"a", 1), (b"b", 0)]
