"""Wrappers that give a sound engine one fault each, while it goes on claiming every feature."""

from dataclasses import replace

from engine.protocol import Sampling
from engine.stream import Stream


class Wrapper:
    def __init__(self, engine):
        self.engine = engine
        self.description = engine.description

    def generate(self, request):
        return self.engine.generate(request)

    def report(self):
        return self.engine.report()

    async def close(self):
        await self.engine.close()


class Ignoring(Wrapper):
    """Uses the given values for these fields of `Sampling` or `Request`, whatever was asked for."""

    def __init__(self, engine, **fixed):
        super().__init__(engine)
        self.options = {name: value for name, value in fixed.items() if hasattr(Sampling, name)}
        self.fields = {name: value for name, value in fixed.items() if name not in self.options}

    def generate(self, request):
        sampling = replace(request.sampling, **self.options)
        return self.engine.generate(replace(request, sampling=sampling, **self.fields))


class Rewriting(Wrapper):
    """Passes each request through `before`, and lets `after` change each step."""

    def __init__(self, engine, before=lambda request: request, after=lambda request, step: None):
        super().__init__(engine)
        self.before = before
        self.after = after

    def generate(self, request):
        inner = self.engine.generate(self.before(request))
        outer = Stream(lambda: self.abort(inner))

        def relay():
            step = inner.take()
            self.after(request, step)
            outer.put(step)

        inner.on_ready = relay
        return outer

    def abort(self, inner):
        inner.close()


class NeverAborting(Rewriting):
    """Lets aborted requests run on, and leaves them out of its report, as an adapter's own count would."""

    def __init__(self, engine):
        super().__init__(engine)
        self.abandoned = []

    def abort(self, inner):
        self.abandoned.append(inner)

    def report(self):
        return replace(self.engine.report(), running=0, waiting=0)


def ignoring(engine, name):
    """An engine that ignores whatever the check of this name looks for."""
    if name == "abort":
        return NeverAborting(engine)
    if name == "adapters":
        return Ignoring(engine, adapter=None)
    if name == "temperature":
        return Ignoring(engine, temperature=0.0)
    if name == "max_tokens":
        return Ignoring(engine, max_tokens=9)
    if name == "eos":
        return Ignoring(engine, eos_token_ids=())
    if name in ("json_schema", "regex", "grammar", "structural_tag"):
        return Ignoring(engine, constraint=None)
    return Ignoring(engine, **{name: getattr(Sampling(1), name)})
