"""Times greedy decoding with guesses beside plain decoding, on real requests: the gain depends on the text."""

import copy
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import wootz as wz
from wootz.bench.models.subject import Subject, label
from wootz.bench.results import OURS, Measurement, Timing
from wootz.llm import Model, Stream

GROUP, PLAIN = "speculation", "plain decoding"
_TURN = 8  # pieces of text. Short turns let both meet the same bandwidth.

_PROSE = (
    "Explain to a visitor how a medieval smith turned iron ore into a blade.",
    "Write the opening of a story about a lighthouse keeper who finds a letter.",
    "Why do the seasons change? Answer in a paragraph.",
)
_CODE = (
    "Write a Python function that merges two sorted lists. Give only the code.",
    "Write a Python class for a stack, with push, pop, peek and is_empty. Give only the code.",
    "Write a Python function that finds an item in a sorted list by binary search. Give only the code.",
)
_EDITS = (
    """Rename the variable `total` to `amount`, and return the whole function.

```python
def invoice(items, tax_rate, discount=0.0):
    total = 0.0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("quantity must be positive")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    return round(total * (1 + tax_rate), 2)
```""",
    """Change the default of `retries` to 5, and return the whole function.

```python
def fetch(session, url, retries=3, delay=0.5):
    for attempt in range(retries):
        response = session.get(url, timeout=10)
        if response.status_code == 200:
            return response.json()
        logging.warning("attempt %d failed", attempt)
        time.sleep(delay * 2**attempt)
    raise RuntimeError(f"could not fetch {url}")
```""",
    """Add a one-line docstring, and return the whole function.

```python
def read_settings(path):
    settings = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, _, value = line.partition("=")
            settings[key.strip()] = value.strip()
    return settings
```""",
)


class Case(NamedTuple):
    title: str
    prompts: tuple[str, ...]  # one for each round
    has_draft: bool
    tokens: int = 80  # the most in an answer


CASES = DRAFTED_PROSE, DRAFTED_CODE, EDIT, PROSE = (
    Case("prose with a draft", _PROSE, True),
    Case("code with a draft", _CODE, True),
    Case("returning an edited function", _EDITS, False, 128),
    Case("prose without a draft", _PROSE, False),
)


def measure(subject: Subject, draft: str | os.PathLike[str] | None) -> Iterator[Measurement]:
    """Each copy of a model has an engine of its own, so no contender finds another's pages or joins its batch."""
    models = {False: copy.copy(subject.model)} | ({True: wz.llm.load(subject.path, draft=draft)} if draft else {})
    plain = copy.copy(subject.model)
    for model in (plain, *models.values()):  # this loads the kernels, and gives a first measure of the costs
        stream = model.stream(subject.text(2) * 12, max_tokens=24, temperature=0, speculate=model is not plain)
        stream.prepare()
        list(stream)
    chosen = [case for case in CASES if case.has_draft in models]
    for prompts in dict.fromkeys(case.prompts for case in chosen):
        cases = [case for case in chosen if case.prompts == prompts]
        rounds = [
            _race([plain, *(models[case.has_draft] for case in cases)], prompt, cases[0].tokens) for prompt in prompts
        ]
        for number, case in enumerate(cases, start=1):
            measurement = Measurement(GROUP, case.title, label(subject.source), 0, subject.type, 1, "tokens")
            if any(answers[number].text != answers[0].text for answers in rounds):
                measurement.fault = "the text differs from that of plain decoding"
            else:
                for name, contender in ((OURS, number), (PLAIN, 0)):
                    measurement.times[name] = Timing([answers[contender].seconds for answers in rounds])
            yield measurement


class _Answer(NamedTuple):
    text: str
    seconds: float  # for a token, after the first


def _race(models: list[Model], prompt: str, tokens: int) -> list[_Answer]:
    """The first model decodes plainly, and the others as they do by default."""
    chat = [{"role": "user", "content": prompt}]
    texts: dict[Stream, str] = {
        model.stream(chat, max_tokens=tokens, temperature=0, speculate=None if number else False): ""
        for number, model in enumerate(models)
    }
    while not all(stream.finish_reason for stream in texts):
        for stream in texts:
            texts[stream] += "".join(itertools.islice(stream, _TURN))
    return [_Answer(text, stream.decode_seconds / max(stream.new_tokens - 1, 1)) for stream, text in texts.items()]
