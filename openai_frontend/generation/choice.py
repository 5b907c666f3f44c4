"""One choice of a generation: engine steps in, updates out. No I/O.

    steps -> ids -> text -> parser -> stop strings -> update

Nothing here depends on how the tokens were grouped into steps. Where the exact token matters (a stop
string, a single call, logprobs), a step is read token by token; otherwise it is read in one go.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from engine.protocol import FinishReason, Step, TokenLogprobs
from openai_frontend.generation.events import CallEnd, CallStart, Event, Finish, ScoredToken, Text, Update
from openai_frontend.generation.plan import Plan
from openai_frontend.generation.stops import StopMatcher
from openai_frontend.models.conversation import Conversation
from tool_parsers import OutputParser


class Choice:
    def __init__(self, plan: Plan, index: int) -> None:
        job, request = plan.job, plan.requests[index]
        self.index = index
        self.tokens = 0  # generated so far, an ending token included
        self.cached_tokens = 0
        self.reasoning_tokens = 0  # known at the finish
        self.finish: Finish | None = None

        self._plan = plan
        self._sampling = request.sampling
        self._text_level = request.prompt_text is not None
        # A new turn is a text of its own, while anything else continues its prompt, leading space and all.
        new_turn = isinstance(job.input, Conversation) and not job.input.continue_final_message
        context = () if new_turn else request.prompt_ids
        self._detokenizer = plan.model.tokenizer.detokenizer(context, plan.hidden_ids)
        self._parser = OutputParser(plan.model.syntax, plan.tools, plan.prompt_tail) if plan.parsed else None
        stops = [stop for stop in job.stop if stop]
        self._stops = StopMatcher(stops, job.include_stop) if stops else None
        self._one_call = bool(plan.tools) and not job.tool_choice.parallel
        self._by_token = bool(stops) or self._one_call or request.sampling.logprobs is not None
        self._calls = 0
        self._ended = False  # by a stop string or the one call, whatever the engine does next
        self._characters = 0
        self._held_space = (
            0  # trailing whitespace, which a parser keeps until it knows that no marker follows
        )
        self._unsent_scores: list[ScoredToken] = []
        self._ids = array("i")  # kept to count reasoning tokens
        self._texts: list[str] = []  # a text-level engine's output, kept to count its tokens

    def read(self, step: Step) -> Update:
        ids = step.token_ids
        if step.finish or self._by_token or not self.tokens:
            return self._read_fully(step)
        # The hot path: mid-output, with nothing to do for each token.
        self.tokens += len(ids)
        text = self._detokenizer.feed(ids)
        if self._parser is None:
            return Update(self.index, [Text(text)] if text else [])
        self._ids.extend(ids)
        events = self._parser.feed(text)
        for event in events:
            if type(event) is CallStart:
                self._name_call(event)
        return Update(self.index, events)

    def _read_fully(self, step: Step) -> Update:
        update = Update(self.index, [], prompt_logprobs=step.prompt_logprobs)
        self.cached_tokens += step.cached_tokens
        if self._plan.job.options.max_tokens == 0:  # The engine had to generate a token, which nobody wants.
            self._end(update, "length")
            return update
        ids, scores = step.token_ids, step.logprobs or ()
        has_ending = bool(step.finish == "stop" and ids and ids[-1] in self._sampling.ending_ids)
        if self._text_level:
            self._texts.append(step.text)
            self._add_text(step.text, update.events)
        else:
            self._add_tokens(ids[:-1] if has_ending else ids, scores, update)
        if self._ended:
            self._end(update, "stop")
        elif step.finish:
            self.tokens += has_ending
            ending = ScoredToken(ids[-1], scores[-1], self._characters) if has_ending and scores else None
            self._end(update, step.finish, ending)
        return update

    def _add_tokens(self, ids: list[int], scores: Sequence[TokenLogprobs], update: Update) -> None:
        for position, group in enumerate([[token] for token in ids] if self._by_token else [ids]):
            self.tokens += len(group)
            if self._parser:
                self._ids.extend(group)
            if scores:
                self._unsent_scores.append(ScoredToken(group[0], scores[position], self._characters))
            self._add_text(self._detokenizer.feed(group), update.events)
            if scores:
                held = len(self._stops.held) + self._held_space if self._stops else 0
                self._send_scores(update, self._characters - held)
            if self._ended:
                return

    def _add_text(self, text: str, events: list[Event]) -> None:
        if text:
            self._characters += len(text)
            if self._parser:
                self._held_space = (
                    len(text) + self._held_space if text.isspace() else len(text) - len(text.rstrip())
                )
            self._add_events(self._parser.feed(text) if self._parser else [Text(text)], events)

    def _add_events(self, found: list[Event], events: list[Event]) -> None:
        """Apply stop strings, which see only the answer's text, and the limit of one call."""
        stops = self._stops
        for event in found:
            if self._ended:
                return
            if isinstance(event, CallStart):
                if self._one_call and self._calls:  # after a broken call, which did not end the choice
                    self._ended = True
                    return
                self._name_call(event)
            if (
                stops
                and isinstance(event, Text)
                and (self._text_level or self.tokens > self._sampling.min_tokens)
            ):
                event.text = stops.feed(event.text)
                self._ended = stops.matched is not None
                if not event.text:
                    continue
            elif stops and stops.held:
                events.append(Text(stops.flush()))
            if events and type(event) is type(events[-1]) and hasattr(event, "text"):
                events[-1].text += event.text  # type: ignore[union-attr]
            else:
                events.append(event)
            if self._one_call and isinstance(event, CallEnd) and self._calls_whole:
                self._ended = True

    @property
    def _calls_whole(self) -> bool:
        return self._parser is None or self._parser.calls_complete

    def _name_call(self, call: CallStart) -> None:
        """Give each call a fresh id: the ones that models write repeat from turn to turn."""
        call.id = self._plan.model.syntax.call_id(call.name, self._plan.past_calls + self._calls)
        self._calls += 1

    def _send_scores(self, update: Update, characters: int) -> None:
        """Scores wait until their text has been sent, so that they give away no part of a stop string."""
        count = bisect_left(self._unsent_scores, characters, key=lambda token: token.offset)
        update.logprobs = [*update.logprobs, *self._unsent_scores[:count]]
        del self._unsent_scores[:count]

    def _end(self, update: Update, reason: FinishReason, ending: ScoredToken | None = None) -> None:
        if not self._ended:
            self._add_text(self._detokenizer.flush(), update.events)
        # After an early end, what the parser still holds is nobody's business, whole or not.
        early, whole_calls = self._ended, self._calls_whole
        if self._parser:
            self._add_events(self._parser.finish(cut_short=reason == "length"), update.events)
            whole_calls = whole_calls if early else self._calls_whole
        matched = self._stops.matched if self._stops else None
        if self._stops and matched is None and self._stops.held:
            update.events.append(Text(self._stops.flush()))
        if matched is None:
            self._send_scores(update, self._characters + 1)
        final: Literal["stop", "length", "tool_calls"] = "stop" if self._ended else reason
        if final == "stop" and self._calls:
            # A call that the parser had to close may lack arguments, so it must not look ready to run.
            final = "tool_calls" if whole_calls else "length"
        self.finish = update.finish = Finish(final, matched, ending)
        self._count_tokens()

    def _count_tokens(self) -> None:
        tokenizer = self._plan.model.tokenizer
        if self._text_level:
            self._ids = array("i", tokenizer.encode("".join(self._texts), False))
            self.tokens = min(len(self._ids), self._sampling.max_tokens)
        if not self._parser or not self._parser.reasoning_spans:
            return
        # A token is reasoning if its first byte is. The parser's spans count characters.
        ids = self._ids.tolist()
        hidden = self._plan.hidden_ids
        sizes = (0 if token in hidden else len(tokenizer.token_bytes(token)) for token in ids[:-1])
        starts = list(accumulate(sizes, initial=0))
        text = tokenizer.detokenizer((), hidden).feed(ids)
        position = size = 0
        for span in self._parser.reasoning_spans:
            edges = []
            for edge in span:
                size += len(text[position:edge].encode())
                position = edge
                edges.append(bisect_left(starts, size))
            self.reasoning_tokens += edges[1] - edges[0]
        self.reasoning_tokens = min(self.reasoning_tokens, self.tokens)
