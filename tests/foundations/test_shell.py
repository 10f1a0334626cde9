"""Reading a command, checked against what running it really does."""

import random
import shlex
import shutil

import pytest

import agentdoc_hooks as hooks
from agentdoc_hooks import wrote

WRITES = (
    r"""
date > f
date 2>>./f
date &>f
date >| ../work/f
exec 3<>f
sed -e s/a/b/ -i f
sed --in-place=.bak -E 's/a;b/c|d/' g f
sed -i '' s/a/b/ f
sed -ni.bak p f
sed -n '/a/w f' g
perl -pi -e 's/a/b/' f
gawk -i inplace '{print}' f
truncate -s 0 f
tee -a g f
mv f g
mv sub/f .
cp -t . sub/f
cp g{,.bak} && mv {g,f}
rm -rf ../work
ln -sf g f
dd if=g of=f
sort g -o f
curl -so f example.com
git checkout HEAD -- f
git -C sub restore ../f
git stash push f
git rm f
sort --out=f g
[[ -f g ]] > f
time -p stdbuf -o L rm f
patch -p1 f < fix.patch
agentdoc-hooks apply f --diff fix.patch
python3 ~/.claude/hooks/agentdoc_hooks.py apply --key k f
python3 fix.py f
python3.12 -m black f
uv run ruff format f
npx prettier --write f
node -e "fs.writeFileSync('f', '')"
sudo -u root env A=1 timeout 5 tee f
bash -lc 'cd sub && tee ../f'
sh -c 'tee "$1"' sh f
eval "tee f"
cd; tee work/f
cd sub; cd -; tee f
pushd sub; popd; tee f
(cd sub); cd sub | cat; tee f
tee ~/work/f
tee "$HOME"/work/f
tee "${PWD}/f"
tee "$(pwd)/f"
a=f; b=$a; tee "$b"
all="g f"; tee $all
all=(g f); tee "${all[@]}"
for x in g.c f.c; do tee "${x%.c}"; done
for d in sub .; do (cd $d && tee f); done
if true; then { ! tee f; }; fi
case x in x) tee f;; esac
tee \f
tee $'f'
tee [e-g]
echo $(tee f)
echo "`tee f`"
cat g > >(tee f)
find . -name 'f*' -exec sed -i s/a/b/ {} +
ls f g | xargs -I{} sed -i s/a/b/ {}
""".strip().split("\n")
    + [
        "cat > f <<'EOF'\nit's > g\nEOF",
        "cat <<-EOF\n\tEOF\ntee f",
        "cat <<EOF\n$(tee f)\nEOF",
        "python3 - <<EOF\nfrom pathlib import Path\np = Path('$HOME/work/f')\np.write_text(p.read_text())\nEOF",
        "cat <<EOF | git apply\n--- a/f\n+++ b/f\nEOF",
        "agentdoc-hooks apply <<EOF\n*** Begin Patch\n*** Update File: f\nEOF",
        "sed -i \\\n  s/a/b/ f # it's done",
    ]
)
DOES_NOT = (
    r"""
cp f g
cp g sub
mv g .
grep x f | tee g
tee xf ff f.bak sub/f
tee g < f
sed s/a/b/ f > g
sed -i -f f g
sed -i f g
truncate -r f g
cd sub && tee f
cd "$somewhere" && tee f
tee '~/work/f' '$HOME/work/f' "*" \*
tee "$unset"f
echo 'tee f; date > f' # > f
[[ g > f ]] && (( 1 > f )) && echo $((1 > f))
a=f tee $a
(a=f); tee $a
touch f
git diff f
git add f
git restore --staged f
git checkout .
git commit -m f
patch --dry-run f
agentdoc-hooks apply --diff f g
python3 f
python3 -m pytest f
python3 -c "print(open('f').read())"
python3 -c "open('g', 'w').write(open('f').read())"
perl -ne print f
black --check f
prettier f
""".strip().split("\n")
    + ["cat <<'EOF'\n$(tee f) > f\nEOF", "cat > g <<EOF\nrm f\nEOF"]
)


@pytest.mark.parametrize("command", WRITES + DOES_NOT)
def test_examples(command):
    assert wrote(command, "/home/me/work/f", cwd="/home/me/work", home="/home/me") == (command in WRITES)


def test_a_folders_name_is_not_a_pattern_and_no_wildcard_matches_a_dot():
    assert wrote("tee *.py", "/[id]/a.py", cwd="/[id]", home="") and not wrote(
        "tee *.py", "/i/a.py", cwd="/[id]", home=""
    )
    assert not wrote("tee *", ".hidden", cwd="/w", home="")


@pytest.mark.parametrize(
    "command, only_reads",
    [
        ("cd src && ls -la | grep x | sort -u | head -5 2>/dev/null; echo $? >&2", True),
        ("git -C x status && git diff HEAD~ -- f && git log --oneline", True),
        ("sed -n '10,20p;/x/p' f; awk '{print $1}' f; find . -name '*.py' | xargs wc -l", True),
        ("for f in *.py; do cat $f; done; bash -c 'rg x'", True),
        *((command, False) for command in ("make", "./ls", "$cmd", "ls > $out", "echo $(make)", "ls 'unclosed")),
        *((command, False) for command in ("sed -n 'e make' f", "sed $flags p f", "awk '{system(1)}'", "uniq a b")),
        *((command, False) for command in ("find . -delete", "git commit", "git diff --output=f", "rg --pre=x y")),
        *((command, False) for command in ("ls() { make; }; ls", "echo ${a:-$(make)}", "PATH=. ls", "cat f | sh")),
        *((f"{runner} run test", False) for runner in ("pnpm", "uv", "poetry", "pipenv")),
        *((command, False) for command in ("git apply --stat --apply p", "sort --out f", "git log --outp=f")),
        *((command, False) for command in ("for f do make; done", "for ((;;)) do make; done", "npx ls", "flock f ls")),
        *((command, False) for command in ("if [[ -f x ]] then make; fi", "c=make; false && c=ls; $c", "awk -o 1")),
        *((command, False) for command in ("o=f; false && o=/dev/null; ls >$o", "ls > /dev/shm/f", "PAGER=x git log")),
    ],
)
def test_what_provably_only_reads(command, only_reads):
    shell = hooks.follow(hooks.Shell("/work", "/home"), command)
    assert (shell.reads_only and not shell.runs_git) == only_reads


@pytest.mark.parametrize(
    "command, changes_no_file",
    [
        ("gh pr view 12 --json title | jq .title", True),
        ("gh issue list; gh run watch 7; gh api repos/a/b", True),
        ("gh pr checkout 12", False),
        ("gh run download 7", False),
        ("gh pr diff > out.patch", False),
        ("git add -A && git commit -m \"$(cat <<'EOF'\nA subject\nEOF\n)\" && git push -u origin HEAD", True),
        ("git fetch --prune", True),
        ("git -c core.hooksPath=hooks commit", False),
        ('git commit -m "$(make message)"', False),
        ("git pull", False),
        ("cat =(ls)", True),
        ("cat =(rm f)", False),
    ],
)
def test_what_needs_no_walk(command, changes_no_file):
    assert hooks.follow(hooks.Shell("/work", "/home"), command).reads_only == changes_no_file


@pytest.mark.parametrize("extra, read", [(0, True), (1, False)])
def test_the_length_limit_from_both_sides(extra, read):
    command = "tee f #".ljust(hooks.MAX_COMMAND_CHARS + extra, "x")
    assert wrote(command, "f", cwd="/", home="") == read and not hooks.follow(hooks.Shell("/", ""), command).reads_only


FILES = ["work/c.py", "work/xc.py", "work/a b.txt", "work/it's", "work/sub/c.py", "work/sub/é.txt", "top.txt"]
FORMS = [
    "echo {n} > {a}",
    "echo {n} >>{a} 2>&1",
    "cat {b} > /dev/null",
    "sed -i 's/$/{n}/' {a}",
    "sed -e '1s/^/{n}/' --in-place -- {a} {b}",
    "sed s/x/y/ {a} | tee -a {b}",
    "grep -c '' {a} | tee {b} >/dev/null",
    "cp {a} {b}",
    "mv -f {a} {b}",
    "rm {a}",
    "truncate -s {n} {a}",
    "sort -r {a} -o {b}",
    "dd if={a} of={b}",
    "cat >> {a} <<'END'\n{n} > {b}\nEND",
    "perl -pi -e 's/^/{n}/' {a}",
    'for f in {a} {b}; do echo {n} >> "$f"; done',
    'v={a}; echo {n} >> "${{v}}"',
    "echo 'rm' {a} '>' {b}",
    "sed -i 's/$/{n}/' *.py",
    "wc -l < {a}",
]


def generated(rng, home):
    folder = rng.choice(["work", "work/sub", ""])
    steps = {"work": ["", "cd sub && cd .. && ", "cd ~/work; "], "work/sub": ["cd sub && ", "cd ./sub/../sub; "]}
    prefix = rng.choice(steps.get(folder, ["cd .. && ", "cd; ", 'cd "$HOME" && ']))

    def spelled(name):
        up = "../" * len(folder.split("/")) if folder else "./"
        near = shlex.quote(name.removeprefix(folder + "/") if name.startswith(folder + "/") else up + name)
        escaped = name.replace(" ", "\\ ").replace("'", "\\'")
        return rng.choice([near, near, shlex.quote(f"{home}/{name}"), f"~/{escaped}", f'"$HOME/{name}"'])

    a, b = map(spelled, rng.sample(FILES, 2))
    command = prefix + rng.choice(FORMS).format(a=a, b=b, n=rng.randrange(100, 999))
    wrapped = [command, f"(\n{command}\n)", f"if true; then\n{command}\nfi", f"env A=1 bash -c {shlex.quote(command)}"]
    return rng.choice(wrapped)


def test_generated_commands_against_what_they_change(box):
    rng = random.Random(4)
    for _ in range(400):
        shutil.rmtree(box.home)
        paths = [box.write(box.home / name, f"{name}\n") for name in FILES]
        command = generated(rng, box.home)
        box.spawn(["bash", "-c", command], cwd=box.home / "work")
        changed = [not path.exists() or box.read(path) != f"{name}\n" for name, path in zip(FILES, paths)]
        assert [wrote(command, path, cwd=box.home / "work", home=box.home) for path in paths] == changed, command
        assert not (
            any(changed) and hooks.follow(hooks.Shell(str(box.home / "work"), str(box.home)), command).reads_only
        )


@pytest.mark.parametrize(
    "command",
    [
        "API_KEY=hunter2 make",
        "export DB_PASSWORD='hunter2 x'",
        "deploy --token hunter2",
        "deploy --client-secret=hunter2",
        "curl -H 'Authorization: Bearer hunter2' x",
        "curl -u me:hunter2 x",
        'curl -d \'{"password": "hunter2"}\' x',
        "git clone https://me:hunter2@host/x",
        "mysql -u root -phunter2",
        'curl -d "{\\"password\\":\\"hunter2\\"}" x',
        "git clone https://hunter2aaaaaaaaaaaaaaa@host/x",
        "npm config set //host/:_authToken hunter2",
        "env PASS=hunter2 KEY=hunter2 PASSWORD=$'hunter2' x --pass hunter2 -storepass hunter2 -pass pass:hunter2",
        "psql -c \"ALTER ROLE me WITH PASSWORD 'hunter2'\"",
        "aws configure set aws_secret_access_key hunter2",
        "echo ghp_hunter2aaaaaaaaaaaaaaaaaaaa sk-ant-hunter2aaaaaaaaaaa AKIAhunter2AAAAAAAAA",
    ],
)
def test_recognisable_secrets_are_left_out_of_a_label(command):
    label = hooks.label_for(command)
    assert "hunter2" not in label and label[:3] == command[:3]


def test_an_ordinary_label_is_the_first_line():
    assert hooks.label_for("mkdir -p task-runner-output/keys && cat > f <<EOF\ntext\nEOF").endswith(
        "keys && cat > f <<EOF …"
    )
