import random

import pytest

import agentdoc_hooks as hooks


def rebuilt(old, new):
    result = list(old)
    for start, end, new_start, new_end in reversed(hooks.line_diff(old, new)):
        result[start:end] = new[new_start:new_end]
    return result


def size(old, new):
    return sum(span.end - span.start + span.new_end - span.new_start for span in hooks.line_diff(old, new))


def shortest(old, new):
    row = [0] * (len(new) + 1)
    for a in old:
        previous, row = row, [0]
        for j, b in enumerate(new):
            row.append(previous[j] + 1 if a == b else max(previous[j + 1], row[j]))
    return len(old) + len(new) - 2 * row[-1]


def test_a_small_diff_is_right_and_shortest():
    rng = random.Random(0)
    for _ in range(1500):
        old, new = (rng.choices("abcdef"[: rng.randint(1, 6)], k=rng.randrange(25)) for _ in range(2))
        assert rebuilt(old, new) == new
        assert size(old, new) == shortest(old, new)


@pytest.mark.parametrize("kinds", [2, 30, 5000])
def test_a_large_shuffled_diff_is_still_right(kinds):
    rng = random.Random(kinds)
    old, new = ([str(rng.randrange(kinds)) for _ in range(5000)] for _ in range(2))
    assert rebuilt(old, new) == new


@pytest.mark.parametrize("versions", [7, 10**9])
def test_a_lock_file_with_every_fifth_line_changed_shows_just_those(versions):
    def lock_file(bump):
        entry = '"p{0}": {{|"version": "{1}",|"dev": true,|"license": "MIT"|}},'
        return [line for n in range(4000) for line in entry.format(n, (2 * n + bump) % versions).split("|")]

    assert size(lock_file(0), lock_file(1)) == 8000


def test_git_applies_our_unified_diffs(box):
    rng, originals, wanted = random.Random(2), {}, {}
    for number in range(60):
        old, new = ("".join(rng.choices(["a\n", "b\r\n", "\n", "-- c\n", "d\f"], k=rng.randrange(40))) for _ in "12")
        name = rng.choice(["plain", "with space", 'q"uote', "é", "tab\t"]) + str(number)
        originals[name], wanted[name] = old, new
    box.commit(originals)
    call = box.begin("Bash", {"command": "make"})
    for name, text in wanted.items():
        box.write(name, text)
    call.end()
    patch = "".join(card["diff"] for card in box.log())
    box.git("checkout", ".")
    box.git("apply", "--whitespace=nowarn", stdin=patch)
    assert {name: box.read(name) for name in wanted} == wanted
