"""`array` and `after` as people type them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apportion import clusterfile
from apportion.errors import BadInputError
from apportion.jobs.indices import Indices, as_in_slurm, normalise_indices, parse_indices
from apportion.pipelines.arrays import expanded

FILE = "queues: [{name: q}]\njobs:\n- {name: a, queue: q}\n- {name: '007', queue: q}\n- name: j\n  queue: q\n  "


@pytest.fixture
def read(tmp_path):
    def read(line):
        (tmp_path / "jobs.yaml").write_text(FILE + line, encoding="utf-8")
        expanded(cluster := clusterfile.load(str(tmp_path / "jobs.yaml")))
        return cluster.jobs[-1]

    return read


@pytest.mark.parametrize(
    ("typed", "indices", "parallel"),
    [
        ("1-3", [1, 2, 3], None),
        ("0-15:4", [0, 4, 8, 12], None),
        ("1,2", [1, 2], None),
        (" 2 , 1, ,2,", [1, 2], None),
        ("1 - 3 % 2", [1, 2, 3], 2),
        ("008-010", [8, 9, 10], None),
        ("[007, 010, ~]", [7, 10], None),
        ("[1-2, 7]", [1, 2, 7], None),
        ("{indices: 010}", [10], None),
        ("{Indices: '1,2', PARALLEL: '010'}", [1, 2], 10),
        ("{indices: 1-2, parallel: , ended: '', failed: []}", [1, 2], None),
    ],
)
def test_forms_of_an_array(read, typed, indices, parallel):
    array = read(f"array: {typed}").array
    assert (parse_indices(array.indices), array.parallel) == (indices, parallel)


@pytest.mark.parametrize("typed", ["", "~", "''", "' '"])
def test_a_blank_array_is_none(read, typed):
    assert read(f"array: {typed}").array is None


@pytest.mark.parametrize(
    ("typed", "names"),
    [("a", ["a"]), ("007", ["007"]), ("a, 007", ["a", "007"]), ("[' a ', ~, '']", ["a"]), ("", []), ("''", [])],
)
def test_forms_of_after(read, typed, names):
    assert read(f"after: {typed}").after == read(f"after_any: {typed}").after_any == names


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("array: 50", "a bare number is ambiguous; write a range such as 0-49"),
        ("array: 007", "a bare number is ambiguous"),
        ("array: 1:30", "cannot read '1:30'"),  # YAML 1.1 would make it 90.
        ("array: 1 2 3", "cannot read '1 2 3'; write a range"),
        ("array: 1..5", "cannot read '1..5'"),
        ("array: -1", "cannot read '-1'"),
        ("array: 5-1", "runs backwards; write 1-5"),
        ("array: 0-9:0", "a step of 0"),
        ("array: []", "has no index"),
        ("array: [0-49%8]", "write array: 0-49%8 without brackets"),
        ("array: {indices: 1,2}", "put text that contains a comma in quotes"),
        ("array: 0-49%0", "array.parallel: should be greater than or equal to 1"),
        ("array: 0-100000", "has 100,001 indices; the maximum is 100,000"),
        ("array: 0-999999999", "has 1,000,000,000 indices"),
        ("array: 1000000000-1000000001", "is too large"),
        (f"array: {'1,' * 600_000}", "is longer than"),
        ("array: {indices: 0-3, ended: 4}", "ended has the index 4"),
        ("after: a 007", "a name is made of"),
        ("after: A", "did you mean 'a'"),
        ("after: a.0", "unknown job 'a.0'"),
        ("after: j", "would wait for itself"),
        ("after: j.1\n  array: 0-1", "would wait for itself"),
        ("after: a\n  afterFailure: a", "cannot both succeed and fail"),
        ("afterok: a", "did you mean 'after'"),
    ],
    ids=lambda it: it[:30],
)
def test_what_is_refused(read, line, cause):
    with pytest.raises(BadInputError) as raised:
        read(line)
    assert cause in str(raised.value)


def test_on_the_command_line_a_lone_number_is_an_index_as_in_slurm(read):
    assert read(f"array: {as_in_slurm('7')}").array.indices == "7"
    assert as_in_slurm("0-9%2") == "0-9%2"


@given(st.sets(st.integers(0, 40), min_size=1) | st.builds(range, st.integers(0, 9), st.just(40), st.integers(1, 9)))
def test_each_set_of_indices_has_one_text_which_reads_back(indices):
    text = normalise_indices(list(indices))
    assert parse_indices(text) == list(Indices(text)) == sorted(indices)
    assert normalise_indices(text) == text == normalise_indices(indices if isinstance(indices, range) else text)
