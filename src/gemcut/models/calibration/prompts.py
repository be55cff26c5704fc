"""What a model is asked, so that the text it writes is varied. The phrases are model-written."""

import random

_SUBJECTS = (
    "ocean currents", "the Roman Empire", "inflation", "the immune system", "jazz", "a city's water supply",
    "black holes", "elections", "baking bread", "copyright law", "a long train journey", "volcanoes",
    "the printing press", "sleep", "chess", "running a small shop", "evolution", "a football final",
    "electric motors", "friendship", "medieval trade", "probability", "a court case", "farming",
    "computer networks", "an old lighthouse", "moral philosophy", "learning a language", "climate", "cinema",
)  # fmt: skip
_PROSE = (
    "Explain {} to a curious reader.",
    "Write a short story that involves {}.",
    "Write an encyclopaedia article on {}.",
    "Write a newspaper report about {}.",
    "Give me a list of questions and answers about {}.",
    "Write a letter to a friend about {}.",
    "Write a dialogue in which two people disagree about {}.",
    "Make up an arithmetic problem about {}, and solve it step by step.",
    "Put some facts and figures about {} into a table, and then into JSON.",
    "Write the abstract and introduction of a research paper on {}.",
)
_ABROAD = (
    "Écris un texte sur : {}.",
    "Schreibe einen Text über: {}.",
    "Escribe sobre: {}.",
    "请用中文介绍: {}",
)
_PROGRAMS = (
    "parses a configuration file", "caches recent results", "walks a graph", "serves HTTP requests",
    "multiplies matrices", "schedules tasks", "validates user input", "queries a database", "sorts records",
    "retries a failed download", "formats dates", "counts the words in files", "keeps a bank account",
)  # fmt: skip
_CODE = (
    "Write a {} program that {}.",
    "Write a {} module, with comments, that {}.",
    "Write unit tests in {} for a function that {}.",
    "Write the reference documentation, with examples, of a {} library that {}.",
)
_LANGUAGES = ("Python", "Python", "Python", "JavaScript", "C++", "Java", "Rust", "Bash")


def prompt(draws: random.Random) -> str:
    kind = draws.random()
    if kind < 0.3:
        return draws.choice(_CODE).format(draws.choice(_LANGUAGES), draws.choice(_PROGRAMS))
    return draws.choice(_ABROAD if kind < 0.38 else _PROSE).format(draws.choice(_SUBJECTS))
