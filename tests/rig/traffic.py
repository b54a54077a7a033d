"""Seeded requests that share prefixes as real ones do: repeats, next turns and branches."""

from kvtier.events import Media

from .jobs import CAT, Job, hint

_RETENTIONS = (
    {"priority": 90},
    {"priority": 5, "ttl_s": 1},
    {"ranges": [{"start": 0, "end": 40, "priority": 80, "ttl_s": 2}], "decode_priority": 10},
    {"store": False},
    {"priority": "high"},
)


SALTS = "pepper", "sea salt"


def _identity(job):
    return {name: getattr(job, name) for name in ("salt", "adapter", "image", "embedded")}


class Traffic:
    def __init__(self, random, longest, salted=0):
        self._salted = salted
        self._random, self._longest = random, longest
        self.past = []
        self._memory = random.choice((4, 12, 25))
        self._rare = random.choice((0, 0.05, 0.2))  # How often a request is of an unusual kind.

    def job(self):
        random, prompt, identity = self._random, [], {}
        if self.past and random.random() < 0.85:
            earlier = random.choice(self.past[-self._memory :])
            identity, prompt = _identity(earlier), self._follow(earlier)
        prompt = (prompt or self._tokens(self._longest))[: self._longest]
        # The same tokens under another identity must not hit.
        for name, values in (
            ("salt", SALTS),
            ("adapter", ("red", "blue")),
            ("image", [Media(name, 10, 24) for name in (CAT, "named")] + [Media(CAT, 32, 24)]),
            ("embedded", (1, 2)),
        ):
            if random.random() < max(self._rare, self._salted * (name == "salt")):
                identity[name] = random.choice((None, *values))
        if (image := identity.get("image")) and image.offset + image.length >= len(prompt):
            identity["image"] = None
        job = Job(
            prompt,
            outputs=random.choice((1, 3, *(random.randint(n, 44) for n in (1, 20, 30)))),
            sampling=random.randrange(2),
            priority=random.randrange(3),
            retention=random.choice(_RETENTIONS) if random.random() < self._rare else None,
            hints=self._hints() if random.random() < self._rare else None,
            **identity,
        )
        self.past.append(job)
        return job

    def again(self, earlier):
        return Job(earlier.prompt, outputs=self._random.choice((1, 20)), **_identity(earlier))

    def _hints(self):
        pick = self._random.choice
        kind, lease = pick(("retain", "retain", "release", "invalidate")), pick("abc")
        return hint(kind, lease, pick((1, 300)), message=str(len(self.past)))

    def _follow(self, earlier):
        way = self._random.random()
        if way < 0.45:
            return earlier.prompt
        if way < 0.75:
            return earlier.tokens[: len(earlier.prompt) + earlier.outputs] + self._tokens(30)
        return earlier.prompt[: self._random.randrange(len(earlier.prompt))] + self._tokens(60)

    def _tokens(self, most):
        count = self._random.randint(1, most)
        if self._random.random() < 0.3:  # Around a block's end, where the off-by-ones are.
            count = max(count // 16 * 16 + self._random.randint(-1, 1), 1)
        return list(self._random.randbytes(count))
