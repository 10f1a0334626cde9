"""A seeded corpus of damaged patches whose right outcome is known by construction.

Files are real: Python from the standard library, and C, Perl, JavaScript and shell from the system. An edit removes
some of a file's lines and adds lines from elsewhere in it. Damage then alters the patch, the file, or both.
"""

import functools
import os
import random
import re
import sysconfig
import unicodedata
from collections import namedtuple
from pathlib import Path

Case = namedtuple("Case", "kind dialect original diff expected")  # `expected` is None if it must be refused.
DIALECTS = ["numbered", "bare", "blocks", "numbered-blocks", "begin-patch"]
SOURCES = [
    (sysconfig.get_path("stdlib"), "*.py"),
    (sysconfig.get_path("stdlib"), "[a-s]*/*.py"),
    (sysconfig.get_path("include"), "*.h"),
    ("/usr/include", "[l]inux/*.h"),
    ("/usr/share/perl", "*/*.pm"),
    ("/usr/share", "doc/python*/**/*.js"),
    ("/usr/share/bash-completion", "completions/*"),
]


class Unsuitable(Exception):
    """This edit does not lend itself to this damage."""


def need(condition):
    if not condition:
        raise Unsuitable
    return condition


@functools.lru_cache(None)
def source_files():
    groups = [sorted(Path(root).glob(pattern)) for root, pattern in SOURCES if os.path.isdir(root)]
    return [
        paths for group in groups if (paths := [p for p in group if p.is_file() and 3000 < p.stat().st_size < 60000])
    ]


def key(line):
    return "".join(line.split())


def indent(line):
    return line[: len(line) - len(line.lstrip())]


def is_comment(line):
    return line.lstrip().startswith(("# ", "// ", "/* ", "* "))


@functools.lru_cache(1024)
def solid_text(lines):
    return "\n".join(["", *filter(None, map(key, lines)), ""])


def occurrences(lines, wanted):
    text, wanted = solid_text(tuple(lines)), solid_text(tuple(wanted))
    count = start = 0
    while start := text.find(wanted, start) + 1:
        count += 1
    return count


@functools.lru_cache(1024)
def wordy(lines):
    return [line.strip() for line in filter(re.compile("[a-z]{4}").search, lines) if "\t" not in line.strip()]


@functools.cache
def plain_lines(path):
    """Return a file's lines, or none if there is anything unusual about it."""
    text = path.read_bytes().decode("utf-8", "replace")
    is_plain = text.isascii() and text.endswith("\n") and not re.search("[\r\f]|={5}", text)
    return text.split("\n")[:-1] if is_plain else []


class Line:
    """A line of the patch. `at` is the file line that it stands for, or comes before if it is added."""

    def __init__(self, tag, text, at):
        self.tag, self.text, self.at, self.new_text = tag, text, at, text


class Edit:
    """A file, and hunks against it. The expected result follows from `file` and `truth`, whatever the patch says."""

    def __init__(self, rng, context=3):
        self.rng = rng
        self.source = lines = list(plain_lines(rng.choice(rng.choice(source_files()))))
        need(len(lines) > 60)
        self.file = [[line] for line in lines]  # Each line's slot may gain or lose lines.
        self.hunks, self.offset, self.wrong_counts, self.finish = [], 0, False, []
        for start in sorted(rng.sample(range(4, len(lines) - 12, 16), rng.choice([1, 1, 2, 3]))):
            end = start + rng.choice([0, 1, 1, 1, 2, 4])
            added = self.invent(lines[start], rng.choice([1, 1, 2, 4] + [0] * (end > start)))
            hunk = [Line(" ", lines[at], at) for at in range(start - context, start)]
            hunk += [Line("-", lines[at], at) for at in range(start, end)] + [Line("+", text, end) for text in added]
            hunk += [Line(" ", lines[at], at) for at in range(end, end + context)]
            need(
                occurrences(lines, self.texts(hunk, " -")) == 1 and sum(map(len, map(key, self.texts(hunk, " -")))) > 24
            )
            need("".join(self.texts(hunk, "+-")).strip())
            self.hunks.append(hunk)
        self.truth = [line for hunk in self.hunks for line in hunk if line.tag != " "]

    def invent(self, beside, count):
        """New lines: others of the file's, each with a word changed, as deep as their neighbour or in a block."""
        pool = wordy(tuple(self.lines()))
        need(pool)
        step = "\t" if "\t" in indent(beside) else "    " if indent(beside) else ""
        made = [
            re.sub("[a-z]{4}", f"new{self.rng.randrange(999)}", self.rng.choice(pool), count=1) for _ in range(count)
        ]
        need(len(set(indent(beside))) <= 1)
        depths = [0, *(text.endswith((":", "{", "(")) for text in made)]
        return [indent(beside) + step * depth + text for depth, text in zip(depths, made)]

    def lines(self):
        return [line for slot in self.file for line in slot]

    def expected(self):
        removed, result = {line.at for line in self.truth if line.tag == "-"}, []
        for at, slot in enumerate(self.file):
            result += [line.new_text for line in self.truth if line.tag == "+" and line.at == at]
            result += slot[1:] if at in removed else slot
        return result

    @staticmethod
    def texts(hunk, tags):
        return [line.text for line in hunk if line.tag in tags]

    def all(self, tags=" -+"):
        return [line for hunk in self.hunks for line in hunk if line.tag in tags]

    def pick(self, tags, test=lambda line: re.search("[a-z]{4}", line.text)):
        return self.rng.choice(need([line for line in self.all(tags) if test(line)]))

    def rewrite(self, change, tags=" -+"):
        before = [line.text for line in self.all(tags)]
        for line in self.all(tags):
            line.text = change(line.text)
        need(before != [line.text for line in self.all(tags)])

    def beside_insertion(self, at):
        """Whether something at this line would leave it open where added lines go."""
        for hunk in self.hunks:
            if not "".join(self.texts(hunk, "-")).strip():
                changes = [n for n, line in enumerate(hunk) if line.tag != " "]
                above = [line.at for line in hunk[: changes[0]] if line.text.strip()] or [0]
                below = [line.at for line in hunk[changes[-1] + 1 :] if line.text.strip()] or [len(self.file)]
                if above[-1] <= at <= below[0]:
                    return True
        return False

    def render(self, dialect):
        parts = []
        for hunk in self.hunks:
            old, new = self.texts(hunk, " -"), self.texts(hunk, " +")
            number = max(sum(map(len, self.file[: hunk[0].at])) + 1 + self.offset, 1)
            body = [line.tag + line.text if line.text is not BARE else "" for line in hunk]
            if dialect == "numbered":  # As git writes it, under the nearest earlier line that starts at the margin.
                heading = next((line[:80] for line in self.source[hunk[0].at - 1 :: -1] if line[:1].isalpha()), "")
                counts = [len(side) + self.wrong_counts * self.rng.choice([-2, -1, 1, 3]) for side in (old, new)]
                parts += [
                    f"@@ -{number},{max(counts[0], 1)} +{number},{max(counts[1], 1)} @@ {heading}".rstrip(),
                    *body,
                ]
            elif dialect in ("bare", "begin-patch"):
                parts += ["@@ ... @@" if dialect == "bare" else "@@", *body]
            else:
                hint = [f":start_line: {number}", "-------"] if dialect == "numbered-blocks" else []
                parts += ["<<<<<<< SEARCH", *hint, *old, "=======", *new, ">>>>>>> REPLACE", ""]
        if dialect == "begin-patch":
            parts = ["*** Begin Patch", "*** Update File: file", *parts, "*** End Patch"]
        elif "blocks" not in dialect:
            parts = ["--- a/file", "+++ b/file", *parts]
        return "".join(part + "\n" for part in parts)


class Bare(str):
    pass


BARE = Bare()
LANDS, REFUSED, EITHER = {}, {}, {}


def lands(function):
    LANDS[function.__name__] = function


def refused(function):
    REFUSED[function.__name__] = function


def either(function):
    """Damage with two readings, which may be refused. If it lands, each new line must be at its true depth."""
    EITHER[function.__name__] = function


def on_files(edit, change):
    edit.finish.append(lambda original, diff, expected: (change(original), diff, expected and change(expected)))


def on_diff(edit, change):
    edit.finish.append(lambda original, diff, expected: (original, change(diff), expected))


@lands
def exact(edit):
    pass


@lands
def thin_context(edit):
    pass


@lands
def wrong_numbers(edit):
    edit.offset, edit.wrong_counts = edit.rng.choice([-30, -3, 1, 7, 400]), True


@lands
def drift_elsewhere(edit):
    edit.file[0] += ["# drift"] * 5
    edit.offset = -5


@lands
def drift_in_context(edit):
    line = edit.pick(" ")
    if edit.rng.random() < 0.5:
        edit.file[line.at] = [line.text + "  # checked"]
    else:
        need(not edit.beside_insertion(line.at))
        edit.file[line.at].append(indent(line.text) + "record(progress)")
        need(not any(other.tag == "+" and other.at == line.at + 1 for other in edit.truth))


@lands
def indent_lost(edit):
    for hunk in edit.hunks:
        indents = [indent(line.text) for line in hunk if line.text.strip()]
        common = min(indents, key=len)
        need(all(other.startswith(common) for other in indents))
        for line in hunk:
            line.text = line.text.removeprefix(need(common))


@lands
def indent_added(edit):
    need("\t" not in "".join(map(indent, edit.texts(edit.all(), " -+"))))
    edit.rewrite(lambda text: "    " + text if text else text)


@lands
def tabs_against_spaces(edit):
    indents = "".join(indent(line.text) for line in edit.all())
    need(len(set(indents)) == 1 and all(any(map(indent, edit.texts(hunk, " -"))) for hunk in edit.hunks))
    swap = ("\t", "    ") if "\t" in indents else ("    ", "\t")
    need(all(any(swap[0] in indent(text) for text in edit.texts(hunk, " -")) for hunk in edit.hunks))
    edit.rewrite(lambda text: indent(text).replace(*swap) + text.lstrip())


@lands
def trailing_space(edit):
    edit.rewrite(lambda text: text + "  " * (edit.rng.random() < 0.5), " -")


@lands
def blank_context_dropped(edit):
    blanks = need([line for line in edit.all(" ") if not line.text])
    need(not any(edit.beside_insertion(line.at) for line in blanks))
    edit.hunks = [[line for line in hunk if line not in blanks] for hunk in edit.hunks]


@lands
def blank_context_bare(edit):
    for line in need([line for line in edit.all(" ") if not line.text]):
        line.text = BARE


@lands
def comment_left_out(edit):
    comment = edit.pick(" ", lambda line: is_comment(line.text) and not edit.beside_insertion(line.at))
    edit.hunks = [[line for line in hunk if line is not comment] for hunk in edit.hunks]
    need(all(occurrences(edit.lines(), edit.texts(hunk, " -")) <= 1 for hunk in edit.hunks))


@lands
def slip_in_context(edit):
    line = edit.pick(
        " ", lambda line: re.search("[a-z]{4}", line.text) and not re.match(r"\s*(def|class|sub) ", line.text)
    )
    at = edit.rng.choice(list(re.finditer("[a-z]{4}", line.text))).start() + 1
    line.text = line.text[:at] + edit.rng.choice(["", "x", line.text[at] * 2]) + line.text[at + 1 :]


@lands
def look_alikes(edit):
    table = str.maketrans({"'": "’", '"': "”", "-": "–"})
    edit.rewrite(lambda text: indent(text) + text.lstrip().translate(table).replace(" ", "\xa0", 1), " -")


@lands
def decomposed_accents(edit):
    line = edit.pick(" -", lambda line: "e" in line.text)
    edit.file[line.at][0] = unicodedata.normalize("NFD", edit.file[line.at][0].replace("e", "é"))
    line.text = line.text.replace("e", "é")


@lands
def crlf_file(edit):
    on_files(edit, lambda text: text.replace("\n", "\r\n"))


@lands
def mixed_endings(edit):
    on_files(edit, lambda text: text.replace("\n", "\r\n").replace("\r\n", "\n", 2))
    need(edit.truth[0].at > 2)


@lands
def crlf_patch(edit):
    on_diff(edit, lambda diff: diff.replace("\n", "\r\n"))


@lands
def byte_order_mark(edit):
    on_files(edit, lambda text: "\ufeff" + text)


@lands
def no_final_newline(edit):
    del edit.file[edit.hunks[-1][-1].at + 1 :]
    need(edit.file[-1][-1])
    on_files(edit, lambda text: text.removesuffix("\n"))


@lands
def pasted_line_numbers(edit):
    style = edit.rng.choice(["{}\t", "{:6}→", "{} | "])
    for line in edit.all(" -"):
        line.text = style.format(line.at + 1) + line.text


@lands
def fence_and_prose(edit):
    on_diff(edit, lambda diff: f"Here is the change:\n\n```diff\n{diff}```\n\nIt does two things:\n- one\n- two\n")


@lands
def out_of_order(edit):
    need(edit.hunks[1:])
    edit.hunks.reverse()


@lands
def jumps_ahead(edit):
    need(edit.hunks[1:])
    edit.hunks = [edit.all()]


@lands
def several_at_once(edit):
    for group in (
        ["slip_in_context", "comment_left_out", "blank_context_dropped", "drift_in_context"],
        ["indent_lost", "indent_added", "tabs_against_spaces", "trailing_space"],
        ["wrong_numbers", "crlf_file", "fence_and_prose", "byte_order_mark"],
    ):
        LANDS[edit.rng.choice(group)](edit)


@lands
def stray_indent(edit):
    line = edit.pick(" ", lambda line: line.text.startswith("    ") and not edit.beside_insertion(line.at))
    line.text = edit.rng.choice(["    " + line.text, line.text[2:]])


@lands
def headers_without_spaces(edit):
    on_diff(edit, lambda diff: diff.replace("--- a/file\n+++ b/file", "---a/file\n+++b/file"))


def lose_one_level(edit):
    """Make the first hunk the only one, four spaces too shallow. Return its new lines and its other solid ones."""
    edit.hunks = edit.hunks[:1]
    edit.truth = edit.all("+-")
    solid = [line for line in edit.all() if line.text.strip()]
    need(all(line.text.startswith("    ") for line in solid))
    edit.rewrite(lambda text: text.removeprefix("    "))
    return need(edit.all("+")), [line for line in solid if line.tag != "+"]


@either
def new_line_with_the_files_indent(edit):
    (first, *others), _ = lose_one_level(edit)
    above = need([line for line in edit.hunks[0][:3] if line.text.strip()])[-1]
    is_statement = re.fullmatch(r" *[\w.]+(?: = [\w.]+)?\([^()]*\);?", above.text)
    need(not others and is_statement and indent(above.text) == indent(first.text) and first.text.strip()[0].isalpha())
    first.text = "    " + first.text


@either
def new_function_beside_a_line_at_the_margin(edit):
    """All but the last line are a level too shallow, and a function is added at the margin before that."""
    lines = edit.lines()
    ends = [at for at in range(6, len(lines)) if lines[at - 2 : at] == ["", ""] and lines[at].startswith("def ")]
    at = edit.rng.choice(need(ends))
    body = lines[at - 5 : at - 2]
    need(all(text.startswith("    ") for text in body) and occurrences(lines, [*body, "", "", lines[at]]) == 1)
    edit.truth = [Line("+", text, at) for text in ("def added():", "    work()", "", "")]
    above = [Line(" ", lines[n].removeprefix("    "), n) for n in range(at - 5, at)]
    edit.hunks = [[*above, *edit.truth, Line(" ", lines[at], at)]]


def add_twin(edit, lines):
    edit.file[-1] += ["", *lines, ""]


@lands
def twice_with_exact_number(edit):
    add_twin(edit, edit.texts(edit.hunks[0], " -"))


@refused
def twice(edit):
    add_twin(edit, edit.texts(edit.hunks[0], " -"))
    edit.offset = 3


@refused
def twice_and_damaged(edit):
    REFUSED["twice"](edit)
    LANDS[edit.rng.choice(["slip_in_context", "trailing_space", "indent_added", "look_alikes"])](edit)


@refused
def another_file(edit):
    other = Edit(edit.rng)
    need(len({*map(key, edit.texts(edit.all(), " -"))} - {*map(key, other.lines())}) > len(edit.all(" -")) / 2)
    edit.file = other.file


@refused
def value_differs(edit):
    line = edit.pick("-", lambda line: re.search(r"\w", line.text))
    at = edit.rng.choice(list(re.finditer(r"\d" if re.search(r"\d", line.text) else r"\w", line.text))).start()
    edit.file[line.at] = [line.text[:at] + ("7" if line.text[at] != "7" else "8") + line.text[at + 1 :]]


@refused
def gone_with_a_twin_in_another_function(edit):
    hunk = edit.hunks[0]
    name = edit.pick(" ", lambda line: line in hunk[:3] and re.match(r"\s*(def|class|sub) \w+ ?[(:{]", line.text))
    edit.file[name.at] = [re.sub(r"(def|class|sub) (\w+)", r"\1 \2s", name.text)]


@refused
def gone_with_a_near_twin(edit):
    hunk = edit.hunks[0]
    differing = need([line for line in hunk if line.tag == " " and re.search("[a-z]{4}", line.text)][:3])
    need(len(differing) == 3)
    twin = [
        re.sub("[a-z]{4}", "other", line.text) if line in differing else line.text for line in hunk if line.tag != "+"
    ]
    need(not any(is_comment(line.text) or re.search(r"#|/\*|//", line.text) for line in differing))
    for line in hunk:
        edit.file[line.at] = []
    add_twin(edit, twin)


@refused
def already_applied(edit):
    edit.file = [[line] for line in edit.expected()]


@refused
def insertion_already_applied(edit):
    edit.hunks = [hunk[: edit.rng.choice([-3, None])] for hunk in edit.hunks if not edit.texts(hunk, "-")]
    need(edit.hunks and len(edit.all("+")) == len(edit.truth))
    REFUSED["already_applied"](edit)


@refused
def resent_with_damage(edit):
    REFUSED["already_applied"](edit)
    LANDS[edit.rng.choice(["trailing_space", "indent_added", "blank_context_dropped", "wrong_numbers"])](edit)


@refused
def quotes_the_text_from_before_its_own_edit(edit):
    need(edit.all("-") and edit.all("+"))
    edit.file = [[line] for line in edit.expected()]
    edit.rewrite(lambda text: text.replace("new", "newer"), "+")


@refused
def indentation_already_changed(edit):
    hunk = edit.hunks[0]
    kept = [line for line in hunk if line.tag != "+" and line.text.strip()]
    need(all(line.text.startswith("    ") for line in kept) and len(kept) < len(edit.texts(hunk, " -")))
    edit.hunks = [[Line(tag, "    " * (tag == "-") + line.text, line.at) for tag in "-+" for line in kept]]


@refused
def target_drifted_beside_a_twin(edit):
    hunk = edit.hunks[0]
    telling = edit.pick(" ", lambda line: line in hunk and len(key(line.text)) > 12 and not is_comment(line.text))
    removed = edit.pick("-", lambda line: line in hunk and line.text.strip())
    twin = [line.text + ".other" * (line is telling) for line in hunk if line.tag != "+"]
    edit.file[removed.at] = [removed.text + ".drifted", indent(removed.text) + "record(progress)"]
    add_twin(edit, twin)


@refused
def unseen_line_in_a_removal(edit):
    line = edit.pick("-", lambda line: line.text and any(o.at == line.at + 1 and o.text for o in edit.all("-")))
    edit.file[line.at].append(indent(line.text) + edit.rng.choice(["# keep me", "keep(me)"]))


@refused
def overlapping(edit):
    need(edit.texts(edit.hunks[0], "-"))
    edit.hunks.append([*edit.hunks[0][:3], Line("+", "other", 0), *edit.hunks[0][3:]])


@refused
def one_impossible_hunk(edit):
    edit.hunks.append([Line(" ", "nowhere(1)", 0), Line("-", "nowhere(2)", 0), Line("+", "somewhere()", 0)])


def make_case(rng, kind, dialect):
    for _ in range(30_000):
        try:
            edit = Edit(rng, context=1 if kind == "thin_context" else 3)
            {**LANDS, **REFUSED, **EITHER}[kind](edit)
        except Unsuitable:
            continue
        sides = ["".join(line + "\n" for line in lines) for lines in (edit.lines(), edit.expected())]
        case = sides[0], edit.render(dialect), None if kind in REFUSED else sides[1]
        for finish in edit.finish:
            case = finish(*case)
        return Case(kind, dialect, *case)
    raise AssertionError(f"no file lends itself to {kind}")


def cases(seed, each, dialects=DIALECTS):
    rng = random.Random(seed)
    for kind in [*LANDS, *REFUSED, *EITHER]:
        for dialect in dialects:
            if kind != "twice_with_exact_number" or "numbered" in dialect:
                yield from (make_case(rng, kind, dialect) for _ in range(each))


def outcome(case, content):
    """Judge what a patcher made of a case; `content` is None if it refused."""
    return "right" if content == case.expected else "refused" if content is None else "wrong"
