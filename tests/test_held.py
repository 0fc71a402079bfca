from hypothesis import given
from hypothesis import strategies as st

from trio_nsqd.channel.held import Held
from trio_nsqd.model.entries import DEAD, DEFERRED, READY, made_ready, pack, position_of, size_of, state_of, time_of
from trio_nsqd.model.lanes import END


@given(st.randoms(use_true_random=True))
def test_held_keeps_its_orders_through_any_removals(rng):
    held, model, positions, now = Held(), [], iter(rng.sample(range(5000), 5000)), 0

    def of(state):
        return [entry for entry in model if state_of(entry) == state]

    for _ in range(40):
        action = rng.choice(["add", "add", "remove", "remove", "remove", "take", "promote", "checkpoint", "empty"])
        if action == "add":
            state, times = rng.choice([DEFERRED, READY, DEAD]), range(now, now + 100)
            model += (new := [pack(rng.choice(times), next(positions), 7, 1, state) for _ in range(rng.randrange(120))])
            held.add(new, state)
        elif action == "remove":
            for _ in range(rng.randint(0, len(model)) // 2):
                held.remove([model.pop(rng.randrange(len(model))) for _ in range(min(2, len(model)))])
        elif action == "take":
            held.take_ready(taken := list(held.ready())[: rng.randrange(20)])
            model = [entry for entry in model if entry not in taken]
        elif action == "promote":
            now += 30
            while held.next_due() * 1000 < now + 0.5:
                held.promote(now, 5)
            due = sorted(entry for entry in of(DEFERRED) if time_of(entry) <= now)
            model = [entry for entry in model if entry not in due] + [*map(made_ready, due)]
        elif action == "checkpoint":
            held.take_changes()
            assert list(held.between(0, END)) == sorted(model, key=position_of)
        else:
            held.clear_living()
            model = of(DEAD)
        assert list(held.ready()) == of(READY)
        assert sorted(held.check_invariants()) == sorted(model)
        assert [held.deferred_count, held.ready_count, held.dead_count] == [len(of(s)) for s in (DEFERRED, READY, DEAD)]
        assert held.bytes == sum(map(size_of, model))
