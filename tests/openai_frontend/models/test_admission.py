import pytest
from hypothesis import given
from hypothesis import strategies as st

from openai_frontend.errors import RateLimited
from openai_frontend.models.admission import Admission, Ticket


class Desk:
    def __init__(self, capacity, max_queued):
        self.admission = Admission(capacity, max_queued, timeout=600)
        self.granted, self.refused = [], []

    def enter(self, caller, wanted=1):
        ticket = Ticket(
            caller, wanted, lambda: self.granted.append(ticket), lambda _: self.refused.append(ticket)
        )
        self.admission.enter(ticket)
        return ticket


async def test_a_flood_does_not_keep_another_caller_waiting():
    desk = Desk(capacity=2, max_queued=100)
    flood = [desk.enter("flood") for _ in range(50)]
    quiet = desk.enter("quiet")
    desk.admission.leave(flood[0])
    assert desk.granted == [*flood[:2], quiet]


async def test_callers_take_turns_at_a_single_place():
    desk = Desk(capacity=1, max_queued=100)
    for caller in "aaaabb":
        desk.enter(caller)
    for turn in range(5):
        desk.admission.leave(desk.granted[turn])
    assert "".join(ticket.caller for ticket in desk.granted) == "aababa"


async def test_a_flood_that_fills_the_queue_gives_way():
    desk = Desk(capacity=1, max_queued=4)
    flood = [desk.enter("flood") for _ in range(5)]
    with pytest.raises(RateLimited):
        desk.enter("flood")
    desk.enter("quiet")
    desk.enter("quiet")
    assert desk.refused == [flood[4], flood[3]]
    with pytest.raises(RateLimited):
        desk.enter("quiet")


async def test_with_no_queue_a_free_place_is_still_granted():
    desk = Desk(capacity=1, max_queued=0)
    ticket = desk.enter("a")
    assert desk.granted == [ticket]
    with pytest.raises(RateLimited):
        desk.enter("b")


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4)) | st.integers(0, 20)))
async def test_the_bounds_hold_and_nothing_leaks(actions):
    desk = Desk(capacity=3, max_queued=4)
    admission, tickets = desk.admission, []
    for action in actions:
        if isinstance(action, tuple):
            try:
                tickets.append(desk.enter(*action))
            except RateLimited:
                assert (admission.running, admission.queued) == (3, 4)
        elif tickets:
            admission.leave(tickets[action % len(tickets)])
        assert admission.running == sum(ticket.held for ticket in tickets) <= 3
        assert admission.queued <= 4
        assert admission.running == 3 or not admission.queued
    for ticket in tickets:
        admission.leave(ticket)
    assert (admission.running, admission.queued) == (0, 0)
