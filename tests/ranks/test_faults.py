import ctypes
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import labkit


def failure(work, *args, **options):
    with pytest.raises(labkit.RankError) as caught:
        labkit.spawn(work, *args, **options)
    print(caught.value)
    return caught.value


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception(culprit):
    def work(rank, world_size):
        if rank == culprit:
            return 1 / 0
        dist.all_reduce(torch.ones(4))

    error = failure(work)
    assert (error.rank, error.reason, error.exception) == (culprit, "exception", "ZeroDivisionError")
    assert "return 1 / 0" in str(error)
    assert f"waiting in all_reduce(float32[4], SUM) for rank {culprit}" in str(error)


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: ctypes.string_at(0), "ctypes.string_at(0)"),
        (lambda: input(), "EOFError"),
    ],
)
def test_a_rank_that_dies(die, words):
    def work(rank, world_size):
        dist.barrier()
        if rank == 2:
            die()
        dist.all_reduce(torch.ones(4))

    error = failure(work, world_size=3)
    assert error.rank == 2
    assert words in str(error)
    assert "all_reduce" in str(error) or "barrier" in str(error)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("then", ["return", "barrier", "same", "larger"])
def test_a_skipped_collective(world_size, culprit, then):
    def work(rank, world_size):
        if rank != culprit:
            dist.all_reduce(torch.ones(4))  # the skipped one
        if then == "barrier":
            dist.barrier()
        elif then != "return":
            dist.all_reduce(torch.ones(4 if then == "same" else 9))

    error = failure(work, world_size=world_size)
    assert error.rank == culprit
    assert "# the skipped one" in str(error)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_ddp_rank_with_fewer_batches(culprit):
    def work(rank, world_size):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(3 if rank == culprit else 4):
            model(torch.ones(1, 2)).sum().backward()
        dist.barrier()

    error = failure(work)
    assert (error.rank, error.reason) == (culprit, "skipped")
    assert ".backward()" in str(error)


@pytest.mark.parametrize(("world_size", "culprit"), [(2, 1), (3, 0), (4, 2)])
def test_unequal_shapes(world_size, culprit):
    error = failure(lambda r, w: dist.all_reduce(torch.ones(5 if r == culprit else 4)), world_size=world_size)
    assert (error.rank, error.reason) == (culprit, "mismatch")
    assert "float32[5]" in str(error) and "float32[4]" in str(error)


@pytest.mark.parametrize(
    "work",
    [
        lambda r, w: dist.all_reduce(torch.ones(4, dtype=torch.int32 if r else torch.float32)),
        lambda r, w: dist.all_reduce(torch.ones(4), op=dist.ReduceOp.MAX if r else dist.ReduceOp.SUM),
        lambda r, w: dist.broadcast(torch.ones(4), src=r),
        lambda r, w: dist.recv(torch.ones(8), 0) if r else dist.send(torch.ones(4), 1),
        lambda r, w: dist.recv(torch.ones(2), 0) if r else dist.send(torch.ones(4), 1),
        lambda r, w: dist.all_to_all_single(torch.ones(2 + r), torch.ones(2), [1 + r, 1], [1, 1]),
    ],
)
def test_other_disagreements(work):
    error = failure(work)
    assert (error.rank, error.reason) == (1, "mismatch")


@pytest.mark.parametrize(("world_size", "culprit"), [(2, 1), (3, 0)])
def test_different_order(world_size, culprit):
    def kinds(rank, world_size):
        x = torch.ones(4)
        if rank == culprit:
            dist.broadcast(x, 0)
            dist.all_reduce(x)
        else:
            dist.all_reduce(x)
            dist.broadcast(x, 0)

    def one_shape(rank, world_size):
        a, b = torch.ones(4), torch.zeros(4)
        if rank == culprit:
            dist.all_reduce(b)
            dist.all_reduce(a)
        else:
            dist.all_reduce(a)
            dist.all_reduce(b)

    for work in (kinds, one_shape):
        error = failure(work, world_size=world_size)
        assert (error.rank, error.reason) == (culprit, "order")


def test_everyone_sends_first():
    def work(rank, world_size):
        dist.send(torch.ones(1), (rank + 1) % world_size)
        dist.recv(torch.ones(1), (rank - 1) % world_size)

    error = failure(work, world_size=3)
    assert error.reason == "deadlock"
    assert "none is receiving" in str(error)


def test_a_message_that_is_never_sent():
    error = failure(lambda rank, world_size: rank or dist.recv(torch.ones(1), 1))
    assert (error.rank, error.reason) == (1, "skipped")


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_endless_loop(culprit):
    def work(rank, world_size):
        while rank == culprit:  # spins
            pass  # spins
        dist.barrier()

    error = failure(work, timeout=2)
    assert (error.rank, error.reason) == (culprit, "timeout")
    assert "# spins" in str(error)
    assert f"waiting in barrier() for rank {culprit}" in str(error)


def test_right_programs_that_look_odd_pass():
    def work(rank, world_size):
        mine, theirs = torch.ones(2), torch.zeros(2)
        if rank == 0:
            time.sleep(1)  # slow is not stuck
            dist.broadcast(mine, 0)
        else:
            dist.broadcast(theirs, 0)
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(mine, group=pair)
        if rank == 0:
            for _ in range(2):
                dist.recv(torch.empty(1))
        else:
            dist.send(torch.ones(1), 0)
        names = [None] * 3
        dist.all_gather_object(names, "x" * rank)
        dist.destroy_process_group()
        return mine[0].item(), names

    assert labkit.spawn(work, world_size=3) == [(n, ["", "x", "xx"]) for n in (2, 1, 2)]


def test_an_unpicklable_result():
    assert "returned cannot be copied" in str(failure(lambda r, w: (x for x in "ab")))
