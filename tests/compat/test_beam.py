import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.worker import statesampler
from apache_beam.transforms import core
from apache_beam.utils.counters import CounterFactory

from fedbeam.compat import beam as compat

pytestmark = pytest.mark.both  # Private names must hold in both environments.


def sampling_period():
    return statesampler.StateSampler("", CounterFactory()).sampling_period_ms


def test_our_settings_last_until_the_last_of_overlapping_jobs_ends():
    first, second = compat.own_settings(), compat.own_settings()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    during = sampling_period()
    second.__exit__(None, None, None)

    assert during < sampling_period() == statesampler.DEFAULT_SAMPLING_PERIOD_MS


def test_beam_inspects_its_own_methods_once_and_finds_the_same(monkeypatch):
    class Own(beam.DoFn):
        def process(self, element, window=beam.DoFn.WindowParam):
            yield element

    def inspected():
        return [core.get_function_arguments(Own(), name) for name in ("process", "process_batch")]

    expected, asked, signature = inspected(), [], core.get_signature
    with compat.own_settings():
        assert inspected() == expected
        monkeypatch.setattr(core, "get_signature", lambda f: asked.append(f) or signature(f))
        assert inspected() == expected

    assert [method.__name__ for method in asked] == ["process"]
    assert core.get_function_args_defaults.__module__ == core.__name__


def test_the_parser_knows_beams_flags_and_no_others():
    known, unknown = compat.flag_parser().parse_known_args(["--project=p", "--projekt=q"])

    assert (known.project, unknown) == ("p", ["--projekt=q"])


def test_options_give_back_their_flags():
    assert compat.given_flags(PipelineOptions(["--direct_num_workers=1"])) == [
        "--direct_num_workers=1"
    ]
