import numpy as np
import pytest

from greenroom import native
from greenroom.errors import EngineFault
from greenroom.experts.cpu_experts import ExpertService
from tests.support.mailbox import Mailbox, compute_expert, host_addresses_of, model_of, random_experts

HIDDEN, USED, EXPERTS = 256, 4, 6


@pytest.fixture(scope="module")
def stacks():
    rng = np.random.default_rng(0)
    layers = [(("Q2_0",) * 3, 320), (("Q4_K", "Q4_K", "Q8_0"), 96), (("F16", "Q2_0", "BF16"), 64)]
    return [random_experts(types, EXPERTS, HIDDEN, width, rng) for types, width in layers]


def serving(pool, stacks):
    model, mailbox = model_of(stacks, USED), Mailbox(stacks[0].gate.columns, USED)
    service = ExpertService(pool, model, host_addresses_of(stacks), mailbox.address)
    pool.before_closing(lambda: mailbox)  # keeps its memory for as long as the service
    return service, mailbox


@pytest.mark.parametrize("isa", ["scalar", None])
@pytest.mark.parametrize("workers", [1, 2, 7])
def test_each_pair_gets_its_experts_output(stacks, workers, isa):
    rng = np.random.default_rng(workers)
    with native.Pool(workers, isa) as pool, native.Pool(1) as judge:
        service, mailbox = serving(pool, stacks)
        for _ in range(8):
            service.watch()
            for layer, stack in enumerate(stacks):
                x = rng.standard_normal((rng.integers(1, 9), HIDDEN), np.float32)
                chosen = rng.integers(-1, rng.integers(0, EXPERTS + 1), (len(x), USED))
                mailbox.outputs[:] = 7
                mailbox.fill(layer, x, chosen)
                mailbox.ring()
                mailbox.wait()
                expected = np.full_like(mailbox.outputs, 7)
                for row, choice in np.argwhere(chosen >= 0):
                    expected[row, choice] = compute_expert(judge, stack, chosen[row, choice], x[row : row + 1])
                assert mailbox.outputs.tobytes() == expected.tobytes()
            service.rest()
            assert np.array_equal(compute_expert(pool, stack, 0, x), compute_expert(judge, stack, 0, x))


def test_busy_time_grows_with_requests_alone(stacks):
    with native.Pool(2) as pool:
        service, mailbox = serving(pool, stacks)
        mailbox.fill(0, np.ones((1, HIDDEN), np.float32), [[0, 1, 2, 3]])
        for rings in True, False, True:
            before = service.busy_ns
            service.watch()
            if rings:
                mailbox.ring()
            service.rest()
            assert service.busy_ns > before if rings else service.busy_ns == before


def test_rest_finishes_a_request_that_has_been_rung(stacks):
    with native.Pool(3) as pool:
        service, mailbox = serving(pool, stacks)
        mailbox.fill(0, np.ones((1, HIDDEN), np.float32), [[0, 1, 2, 3]])
        for _ in range(200):
            service.watch()
            mailbox.ring()
            service.rest()
            assert mailbox.answered


@pytest.mark.parametrize(("layer", "rows", "expert"), [(3, 1, 0), (-1, 1, 0), (0, 9, 0), (0, -1, 0), (0, 1, EXPERTS)])
def test_a_request_outside_the_model_is_answered_and_reported(stacks, layer, rows, expert):
    with native.Pool(2) as pool:
        service, mailbox = serving(pool, stacks)
        mailbox.fill(layer, np.ones((1, HIDDEN), np.float32), [[0, expert, -1, -1]])
        mailbox.words[65] = rows
        service.watch()
        mailbox.ring()
        mailbox.wait()
        with pytest.raises(EngineFault, match="does not have"):
            service.rest()
        service.watch()
        service.rest()


def test_rest_gives_up_on_a_request_that_outlasts_its_patience(pytestconfig):
    slow = [random_experts(("Q2_0",) * 3, USED, 2560, 2560, np.random.default_rng(0))]
    with native.Pool(1, "scalar", patience=0.02) as pool:
        service, mailbox = serving(pool, slow)
        pytestconfig.add_cleanup(lambda: mailbox)  # so impatient a pool may not wait for its thread when it closes
        mailbox.fill(0, np.ones((8, 2560), np.float32), np.arange(USED))
        service.watch()
        mailbox.ring()
        with pytest.raises(EngineFault, match="stalled"):
            service.rest()
        mailbox.wait()


def test_a_watching_pool_takes_no_other_work_and_can_be_closed(stacks):
    with native.Pool(2) as pool:
        service, _ = serving(pool, stacks)
        service.watch()
        with pytest.raises(EngineFault, match="busy"):
            compute_expert(pool, stacks[0], 0, np.ones((1, HIDDEN), np.float32))
    with pytest.raises(EngineFault, match="closed"):
        service.watch()
