import itertools

import pytest

from stillhouse.parallel.pipeline import Action, Pass, build_schedule


def replay(schedule, chunks):
    """Plays the lists as NCCL at its worst would: a send or receive blocks until its peer is at the matching one.

    Returns the passes that ran, and the most forward passes that each rank held at once.
    """
    pp = len(schedule)
    at, inputs, ran = [0] * pp, [set() for _ in schedule], []
    held, most = [0] * pp, [0] * pp
    moved = True
    while moved:
        moved = False
        for rank, actions in enumerate(schedule):
            while at[rank] < len(actions):
                kind, work, peer = actions[at[rank]]
                if kind == "run":
                    assert work.chunk % pp == rank
                    if work.backward or work.chunk:
                        inputs[rank].remove(work)
                    turns = not work.backward and work.chunk == chunks - 1
                    inputs[rank].add(work._replace(backward=True) if turns else work.feeds())
                    ran.append(work)
                    held[rank] += -1 if work.backward else 1
                    most[rank] = max(most[rank], held[rank])
                elif kind == "send" and schedule[peer][at[peer] : at[peer] + 1] == [Action("receive", work, rank)]:
                    inputs[rank].remove(work), inputs[peer].add(work)
                    at[peer] += 1
                else:
                    break
                at[rank] += 1
                moved = True
    assert at == [len(actions) for actions in schedule], "deadlock"
    return ran, most


@pytest.mark.parametrize("pp", range(1, 17))
def test_no_schedule_deadlocks_under_unbuffered_sends(pp):
    counts = range(3 * pp + 2) if pp <= 6 else [0, 1, 2, pp - 1, pp, pp + 1, 2 * pp - 1, 2 * pp + 1, 3 * pp + 2]
    for virtual, batches in itertools.product([1, 2, 3], counts):
        chunks = pp * virtual
        for lowest in {0, chunks // 2, chunks - 1, chunks}:
            ran, _ = replay(build_schedule(pp, virtual, batches, lowest), chunks)
            expected = [Pass(False, b, c) for b in range(batches) for c in range(chunks)]
            expected += [Pass(True, b, c) for b in range(batches) for c in range(lowest, chunks)]
            assert sorted(ran) == sorted(expected)
            for chunk in range(lowest, chunks):  # the gradient buffers rely on the last micro-batch coming last
                assert [w.micro_batch for w in ran if w.backward and w.chunk == chunk] == list(range(batches))


def test_the_replay_does_detect_a_deadlock():
    forward, backward = Pass(False, 0, 1), Pass(True, 0, 0)
    with pytest.raises(AssertionError, match="deadlock"):
        replay([[Action("send", forward, 1)], [Action("send", backward, 0)]], 2)


def test_activations_in_flight_do_not_grow_with_the_micro_batches():
    assert replay(build_schedule(4, 1, 32, 0), 4)[1] == [4, 3, 2, 1]
    assert replay(build_schedule(4, 2, 32, 0), 8)[1] == [11, 9, 7, 5]
