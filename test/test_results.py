import random
from collections import Counter

import pytest

from carla_sync.results import Account, Ledger


@pytest.mark.parametrize("seed", range(20))
def test_a_ledger_equals_brute_force(seed):
    chance = random.Random(seed)
    ranked = ["unseen", "late", "broken", "kept"]
    ledger, marks = Ledger(30, ranked[:3]), [["unseen"] for _ in range(30)]
    for _ in range(12):
        numbers, fate = chance.sample(range(30), chance.randrange(6)), chance.choice(ranked)
        ledger.keep(numbers) if fate == "kept" else ledger.leave_out(numbers, fate)
        for number in numbers:
            marks[number].append(fate)
    fates = Counter(max(own, key=ranked.index) for own in marks)
    kept = fates.pop("kept", 0)
    assert ledger.account().document() == {"messages": 30, "exported": kept, "left_out": fates}


def test_an_account_must_add_up():
    with pytest.raises(ValueError, match="do not make 5"):
        Account(total=5, kept=3, left_out={"late": 1})
