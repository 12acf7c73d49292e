import pytest

from apportion.cluster import Job
from apportion.errors import BadInputError
from apportion.jobs.output_paths import PathValues, resolve
from apportion.model import build

VALUES = PathValues(job="sweep.7", index=7, replica=1, job_id=52, array_id=44, node="n1", user="ann")


@pytest.mark.parametrize(
    ("path", "resolved"),
    [
        ("/l/%j-%a-%r", "/l/sweep.7-7-1"),
        ("/l/%A_%4a.%010i", "/l/44_0007.0000000052"),
        ("%u/%9N%%j", "/50%j/ann/n1%j"),
    ],
)
def test_patterns_are_replaced_in_the_path_and_not_in_the_workdir(path, resolved):
    assert resolve(Job(name="j", queue="q", workdir="/50%j", output=path).output, "/50%j", VALUES) == resolved


@pytest.mark.parametrize("field", ["output", "errorOutput"])
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/l/%x", "unknown pattern '%x'; the patterns are %j"),
        ("/l/50%", "unknown pattern '%'"),
        ("/l/%4%", "unknown pattern '%4%'"),
        ("/l/%11a", "pads to more than 10 digits"),
        ("  ", "is blank"),
        ("/logs/", "names a folder"),
        ("~/out", "'~' is not expanded"),
        ("out", "is relative to the scratch folder"),
        ("/a\nb", "control characters"),
    ],
)
def test_a_bad_path_is_refused_with_its_cause(field, path, cause):
    with pytest.raises(BadInputError, match=cause):
        build(Job, name="j", queue="q", **{field: path})


def test_a_blank_path_is_none_and_spaces_around_one_are_dropped():
    assert [Job(name="j", queue="q", output=it).output for it in ("", " /a b ")] == [None, "/a b"]


def test_an_interactive_job_has_no_file():
    with pytest.raises(BadInputError, match="output cannot be used with stdin or tty"):
        build(Job, name="j", queue="q", tty=True, output="/out")
