import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxhmm.fitting import validation
from jaxhmm.fitting.validation import LabelledRows, count_chain, split


def rows_of(*labels):
    joined = np.concatenate([*labels, [-1]]).astype(int)
    series = np.repeat(np.arange(len(labels) + 1), [*map(len, labels), 1])
    return LabelledRows(
        np.arange(len(joined), dtype=float)[:, None], joined, series, joined.max() + 1
    )


def walk(length, run=10):
    return np.arange(length) // run % 2


def assert_each_label_is_held_out_once(rows, folds):
    assert_array_equal(np.sort(folds.pieces[folds.truth >= 0]), np.flatnonzero(rows.labels >= 0))
    for fold in range(folds.n_folds):
        for piece in folds.pieces[:, fold]:
            real = piece[piece >= 0]
            assert (np.diff(real) == 1).all()
            assert len(set(rows.series[real])) <= 1
            assert (folds.of_row[real] == fold).all()


def test_four_series_or_more_are_held_out_whole():
    rows = rows_of(*(walk(length) for length in (30, 700, 45, 60, 33, 21, 90)))
    folds = split(rows)
    assert (folds.unit, folds.n_folds) == ("whole series", 5)
    assert all(len(set(folds.of_row[rows.series == number])) == 1 for number in range(7))
    assert_each_label_is_held_out_once(rows, folds)


def test_few_series_are_cut_into_blocks_of_their_labelled_rows():
    partly = np.where(np.arange(1000) < 200, walk(1000), -1)
    rows = rows_of(partly, np.full(50, -1), walk(100))
    folds = split(rows)
    assert folds.unit == "blocks of time"
    assert_array_equal(folds.of_row[:200], np.arange(200) // 40)
    assert_each_label_is_held_out_once(rows, folds)


def test_no_way_of_holding_out_is_used_that_removes_whole_classes():
    own_series = rows_of(*(np.full(100, number) for number in range(5)))
    one_run_each = rows_of(np.repeat(np.arange(10), 20))
    for rows, unit in ((own_series, "blocks of time"), (one_run_each, "blocks of each class")):
        assert split(rows).unit == unit
        assert_each_label_is_held_out_once(rows, split(rows))


def test_long_data_is_thinned_but_keeps_its_rare_class(monkeypatch):
    monkeypatch.setattr(validation, "MOST_SCORED", 5000)
    labels = walk(100_000)
    labels[[1300, 41_111, 77_777]] = 2
    truth = split(rows_of(labels)).truth
    assert 4 * 5000 / 6 < np.count_nonzero(truth >= 0) < 2 * 5000
    assert np.count_nonzero(truth == 2) == 3


def test_lags_and_transitions_do_not_cross_from_one_series_to_the_next():
    rows = rows_of([0, 0, 1], [0, 1, 1, 1])
    assert_array_equal(rows.transition_counts(), [[1, 2], [0, 2]])
    assert_array_equal(rows.lagged(2)[:7, 0], [np.nan, np.nan, 0, np.nan, np.nan, 3, 4])


def test_scattered_labels_give_the_chain_that_all_labels_give():
    labels = walk(20_000, run=40)
    scattered = np.where(np.arange(20_000) % 7, -1, labels)
    chains = [count_chain(rows_of(each), False, False) for each in (labels, scattered)]
    assert_allclose(chains[1].transition, chains[0].transition, rtol=0.02)


def test_an_ordinal_chain_counts_a_jump_as_its_steps():
    chain = count_chain(rows_of(np.tile(np.repeat([0, 2, 1], 20), 50)), True, False)
    assert chain.transition[0, 2] == chain.transition[2, 0] == 0
    assert_allclose(chain.transition[0, 1], 1 / 20, rtol=0.02)
