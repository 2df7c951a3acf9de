"""Which decoding sequences read their common blocks together."""

import numpy as np

from octavo.runner.arrangement import find_groups


def groups_of(*prefixes, positions=None):
    """Each sequence is a list of shared block ids, followed by blocks of its own."""
    table = np.arange(1000, 1000 + 200 * len(prefixes)).reshape(-1, 200)
    for row, prefix in zip(table, prefixes, strict=True):
        row[: len(prefix)] = prefix
    positions = np.array(positions or [64 * len(prefix) + 70 for prefix in prefixes])
    found = find_groups(table, np.arange(len(table)), positions, 64)
    return [(members.tolist(), num_blocks) for members, num_blocks in found]


def test_groups_by_prefix_and_leaves_out_the_rest():
    first, second = range(60), range(100, 150)
    found = groups_of(first, second, [], first, second, second, first, range(300, 400))
    assert found == [([0, 3, 6], 60), ([1, 4, 5], 50)]


def test_long_documents_win_over_a_short_system_prompt():
    first, second = [*range(5), *range(100, 160)], [*range(5), *range(200, 270)]
    assert groups_of(*[first] * 3, *[second] * 3) == [([0, 1, 2], 65), ([3, 4, 5], 75)]


def test_a_block_that_a_member_has_not_passed_is_not_shared():
    assert groups_of(*[range(90)] * 3, positions=[6000, 64 * 80 - 1, 6000]) == [([0, 1, 2], 79)]


def test_little_sharing_is_not_worth_a_kernel():
    assert groups_of(*[range(10)] * 3) == groups_of(*[range(100)] * 2) == []
