import re
from pathlib import Path

import pytest

from compaction import HistoryFlagError, InvalidRequestError
from compaction.cli.main import main
from compaction.core.flags import KEEPS_HISTORY, WAYS_ON, WHY
from compaction.recipes import check, check_recipes, scan_recipes
from compaction.recipes.shell import commands

FLAG = "truncate_history_thinking"
DROPS, KEEPS = "kw:\n  FLAG: true\n", "kw:\n  FLAG: false\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUT", raising=False)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.replace("FLAG", FLAG).encode())


@pytest.fixture
def places(capsys):
    """Writes the files, checks the first, and returns each finding's `file:line`."""

    def run(files):
        write(files)
        status = main(["check", next(iter(files))])
        out, err = capsys.readouterr()
        found = re.findall(r"^(\S+:\d+): ", out, re.MULTILINE)
        assert (status, err) == (int(bool(found)), "")
        return found

    return run


def test_a_finding_gives_file_line_key_fix_and_the_offline_exception(capsys):
    write({"run.yaml": "defaults: base.yaml\n", "base.yaml": DROPS})
    assert main(["check", "run.yaml"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"base.yaml:2: kw.{FLAG}=true is not supported (inherited by run.yaml). "
        "Remove it, or set it to false.",
        "",
        WHY,
        WAYS_ON,
        "This applies to RL rollouts only: offline fine-tuning may use these flags.",
    ]


@pytest.mark.parametrize(("flag", "keeps"), KEEPS_HISTORY.items())
def test_only_the_value_that_keeps_history_passes(places, flag, keeps):
    assert places({"a.yaml": f"{flag}: {keeps}"}) == []
    assert places({"a.yaml": f"{flag}: {not keeps}"}) == ["a.yaml:1"]
    assert places({"a.yaml": f"{flag}: '{keeps}'"}) == ["a.yaml:1"]


# VALUE is tried as true, which must be found on the given line, and as false, which must pass.
RECIPES = [
    ("a.yaml", "a:\n  - b:\n      FLAG: VALUE  # FLAG: true\n", 3),
    ("a.yaml", "a: 1\n---\nb: !custom\n  FLAG: VALUE\n", 4),
    ("a.yaml", "x: &FLAG VALUE\nkw: &kw\n  FLAG: *FLAG\nb: *kw\n", 3),
    ("a.yaml", "kw:\n  FLAG: VALUE\n  <<: {FLAG: true}\n", 2),
    ("a.yaml", "kw:\n  <<:\n    - FLAG: VALUE\n    - FLAG: true\n", 3),
    ("a.yaml", "a: &a\n  self: *a\n  FLAG: VALUE\n", 3),
    ("a.yaml", "policy.kw.FLAG: VALUE\n", 1),
    ("a.yaml", "defaults:\n  FLAG: VALUE\n", 2),
    ("a.yaml", "x: [VALUE]\nkw:\n  FLAG: ${x[0]}\n", 3),
    ("a.yaml", "a:\n  x: VALUE\n  kw:\n    y: ${..x}\n    FLAG: ${.y}\n", 5),
    ("a.yaml", "a: {x: false, k: &k {FLAG: '${..x}'}}\nb: {x: VALUE, k: *k}\n", 1),
    ("a.yaml", "a: {x: VALUE}\nb: ${a}\nFLAG: ${b.x}\n", 3),
    ("a.yaml", "shared: {FLAG: VALUE}\nkw: ${shared}\n", 1),
    ("a.yaml", "x: VALUE\nFLAG: ${oc.select:absent,${x}}\n", 2),
    ("a.yaml", "FLAG: ${oc.decode:${oc.env:CUT,VALUE}}\n", 1),
    ("a.yaml", 'kw: \'{"a": 1, "FLAG": VALUE}\'\n', 1),
    ("a.yaml", "x: VALUE\nkw: '{\"FLAG\": ${x}}'\n", 2),
    ("a.yaml", "run: >\n  vllm serve m\n  --kwargs '{\"FLAG\": VALUE}'\n", 3),
    ("a.yaml", "overrides:\n  - ++kw.FLAG=VALUE\n", 2),
    ("a.yaml", "data:\n  c.yaml: |\n    # FLAG: true\n    FLAG: VALUE\n", 4),
    ("a.json", '{\n\t"u": "http://x", // FLAG: true\n\t"a": [{"FLAG": VALUE}]\n}', 3),
    ("a.json", '{\n"kw": "{\\"FLAG\\": VALUE}"}', 2),
    ("a.toml", "# FLAG = true\n[a]\nFLAG = false\n[[b]]\nkw = { FLAG = VALUE }\n", 5),
    ("a.sh", "# don't: FLAG=true\npython t.py \\\n  +kw.FLAG=VALUE \\\n  x=1 # FLAG=true\n", 3),
    ("a.sh", "python t.py '++kw={a: 1, FLAG: VALUE}'\n", 1),
    ("a.sh", "vllm serve m --default-chat-template-kwargs '{\"FLAG\": VALUE}'\n", 1),
    ("a.sh", "vllm serve m --kwargs.FLAG VALUE --port 1\n", 1),
    ("a.sh", 'export CUT=VALUE\npython t.py kw.FLAG="$CUT"\n', 2),
    ("a.sh", 'CUT=${CUT:-VALUE}\nserve --kwargs "{\\"FLAG\\": ${CUT}}"\n', 2),
    ("a.sh", "CUT=VALUE\nserve --kwargs '{\"FLAG\": '\"$CUT\"'}'\n", 2),
    ("a.sh", 'KW=\'{"FLAG": VALUE}\'\nserve --kwargs "$KW"\n', 1),
    ("a.sh", 'ARGS=(\n  a=1\n  kw.FLAG=VALUE\n)\npython t.py "${ARGS[@]}"\n', 3),
    ("a.sh", 'args="kw.FLAG=VALUE a.b=1"\n', 1),
    ("a.sh", "COMMAND=\"uv run t.py \\\n  kw.FLAG='VALUE' a=1\" sbatch ray.sub\n", 2),
    ("a.sh", "cat <<EOF > c.yaml\n# it's\nkw:\n  FLAG: VALUE\nEOF\n", 4),
    ("a.sh", "echo '{\"FLAG\": VALUE}' > kw.json\n", 1),
    ("a.sh", 'args="+a={b: 1} +kw.FLAG=VALUE"\n', 1),
    ("a.sh", "n=$((1<<EOFS))\ncat <<EOF\nkw.FLAG=true\nEOF\npython t.py FLAG=VALUE", 5),
    ("a.sh", "cat <<-A\n\tA\ncat <<A >c.yaml\nFLAG: VALUE\nA\ncat <<A\n", 4),
    ("a.sh", "n=$((1<<k))\npython t.py FLAG=VALUE", 2),
    ("a.sh", 'python - <<PY\nc["clear_thinking"]=False;c["FLAG"]=VALUE\nPY', 2),
    ("a.yaml", 'kw: |\n  {\\"stop\\": \\" #\\", \\"FLAG\\": VALUE, "b": 1}', 2),
    ("a.sh", 'KW="${KW:-"{\\"FLAG\\": VALUE}"}"', 1),
    ("launch", "python t.py FLAG=VALUE", 1),
]


@pytest.mark.parametrize(("name", "text", "line"), RECIPES)
def test_a_flag_is_judged_wherever_it_is_written(places, name, text, line):
    assert places({name: text.replace("VALUE", "true")}) == [f"{name}:{line}"]
    assert places({name: text.replace("VALUE", "false")}) == []


@pytest.mark.parametrize(("name", "text", "line"), RECIPES)
def test_crlf_a_byte_order_mark_and_non_ascii_comments_change_nothing(places, name, text, line):
    saved = f"\ufeff# naïve 思考 🙂\n{text}".replace("\n", "\r\n")
    assert places({name: saved.replace("VALUE", "true")}) == [f"{name}:{line + 1}"]
    assert places({name: saved.replace("VALUE", "false")}) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", ""),
        ("a.yaml", "title: we once tried FLAG=true here"),
        ("a.yaml", "description: never pass +kw.FLAG=true"),
        ("a.yaml", "template: '{%- set FLAG = FLAG if FLAG is defined else True %}'"),
        ("a.yaml", "my_FLAG: true\nFLAG_note: true"),
        ("a.sh", "echo Do not pass kw.FLAG=true >&2"),
        ("a.sh", "die 'FLAG=true is refused'"),
        ("a.sh", "cat <<EOF\nUsage: run.sh kw.FLAG=true\nEOF\n"),
        ("a.sh", "python t.py '~kw.FLAG=true' ~kw.FLAG kw.FLAG=False"),
    ],
)
def test_mentions_and_deletions_are_not_findings(places, name, text):
    assert places({name: text}) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "FLAG: ${absent}"),
        ("a.yaml", "FLAG: ${a}\na: ${FLAG}"),
        ("a.yaml", "FLAG: ${oc.env:CUT}"),
        ("a.yaml", "FLAG: ${mul:0,1}"),
        ("a.yaml", "FLAG: ???"),
        ("a.yaml", "FLAG: !env CUT"),
        ("a.sh", "python t.py kw.FLAG=$1"),
        ("a.sh", "python t.py kw.FLAG=$(cat f)"),
        ("a.sh", 'python t.py "kw.FLAG=$(cat f)"'),
        ("a.sh", "python t.py kw.FLAG=`cat f`"),
        ("a.sh", "python t.py 'kw.FLAG=${oc.select:other,false}'"),
        ("a.sh", "if x; then CUT=true; else CUT=false; fi; python t.py kw.FLAG=$CUT"),
    ],
)
def test_a_value_that_cannot_be_resolved_is_reported(capsys, name, text):
    write({name: text})
    assert main(["check", name]) == 1
    assert f"{FLAG} has a value that cannot be resolved" in capsys.readouterr().out


def test_the_environment_wins_over_a_default_and_gives_strings(places, monkeypatch):
    write({"a.yaml": "FLAG: ${oc.env:CUT,false}"})
    assert [finding.value for finding in scan_recipes("a.yaml").findings] == ["False"]
    monkeypatch.setenv("CUT", "true")
    assert places({"a.yaml": "FLAG: ${oc.decode:${oc.env:CUT,false}}"}) == ["a.yaml:1"]
    assert places({"a.sh": "python t.py kw.FLAG=${CUT:-false}"}) == ["a.sh:1"]


PARENTS = {
    "drops.yaml": DROPS,
    "keeps.yaml": KEEPS,
    "sub/mid.yaml": "defaults: ../drops.yaml",
    "asks.yaml": "cut: false\nFLAG: ${cut}",
    "nested.yaml": "a:\n  kw: {FLAG: true}",
    "model/drops.yaml": DROPS,
    "model/keeps.yaml": KEEPS,
    "model/top.yaml": f"# @package _global_\n{DROPS}",
    "exp/safe.yaml": "# @package _global_\ndefaults:\n  - override /model: keeps",
}


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("defaults: sub/mid.yaml", ["drops.yaml:2"]),
        (f"defaults: sub/mid.yaml\n{KEEPS}", []),
        (f"defaults: keeps.yaml\n{DROPS}", ["run.yaml:3"]),
        ("defaults: [drops.yaml, keeps.yaml]", []),
        ("defaults: [keeps.yaml, drops.yaml]", ["drops.yaml:2"]),
        ("defaults: drops.yaml\nkw: null", []),
        ("defaults: drops.yaml\nkw: ???", ["drops.yaml:2"]),
        ("defaults: drops.yaml\nkw: {_override_: true}", []),
        ("defaults: nested.yaml\na: {kw: {_override_: true}}", ["nested.yaml:2"]),
        ("defaults: asks.yaml\ncut: true", ["asks.yaml:2"]),
        (f"defaults: [drops, _self_]\n{KEEPS}", []),
        (f"defaults: [_self_, drops]\n{KEEPS}", ["drops.yaml:2"]),
        (f"defaults: [model: drops]\n{KEEPS}", ["model/drops.yaml:2"]),
        ("defaults: [model: drops]\nmodel: {kw: {FLAG: false}}", []),
        ("defaults: [model/drops]\nmodel: {kw: {FLAG: false}}", []),
        ("defaults: [model@a.b: drops]\na: {b: {kw: {FLAG: false}}}", []),
        ("defaults: [model: [keeps, drops]]", ["model/drops.yaml:2"]),
        (f"defaults: [model: top]\n{KEEPS}", []),
        (f"defaults: [model@a: top]\n{KEEPS}", ["model/top.yaml:3"]),
        ("defaults: [model: drops, exp: safe]", []),
        ("defaults: [model: keeps, override model: drops]", ["model/drops.yaml:2"]),
        ("defaults: [model: drops, model@b: '${model}']", ["model/drops.yaml:2"]),
        ("defaults: [optional model: absent, exp: null, override hydra/launcher: x]", []),
    ],
)
def test_the_value_left_after_inheritance_is_judged(places, recipe, expected):
    assert places({"run.yaml": recipe, **PARENTS}) == expected


def test_hydra_parents_are_found_on_the_search_path(places):
    recipe = "hydra: {searchpath: ['file://lib/conf']}\ndefaults: [trainer]"
    found = places({"mine/run.yaml": recipe, "lib/conf/trainer.yaml": DROPS})
    assert found == ["lib/conf/trainer.yaml:2"]


@pytest.mark.timeout(10)
@pytest.mark.parametrize("level", ["{{x: *a{0}, y: *a{0}}}", "{{<<: [*a{0}, *a{0}]}}"])
def test_an_alias_bomb_is_checked_without_expanding_it(places, level):
    bomb = "a0: &a0 {FLAG: true}\n"
    bomb += "".join(f"a{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(60))
    assert places({"a.yaml": f"{bomb}defaults: b.yaml", "b.yaml": bomb}) == ["a.yaml:1"]


# Each would outlast the suite's timeout if the time grew with the square of its length.
DEGENERATE = {
    "open here-documents.sh": lambda: "x <<a\n" * 100_000,
    "here-documents on one line.sh": lambda: "<<a " * 150_000,
    "a long tag.sh": lambda: "x <<" + "a" * 1_000_000,
    "open variables.sh": lambda: "${" * 500_000,
    "open Jinja.sh": lambda: "x 'FLAG " + "{%" * 500_000 + "'",
    "escaped quotes.sh": lambda: "x 'FLAG " + '\\"' * 200_000 + "'",
    "flags in one word.sh": lambda: "x '" + "FLAG=" * 50_000 + " y'",
    "statements on one line.sh": lambda: "x '" + "FLAG=a b;" * 50_000 + "'",
    "a value in base 60.yaml": lambda: "a: 1" + ":1" * 1000 + ".0",
    "an open choice.yaml": lambda: "defaults: [override g: '" + "${" * 300_000 + "']",
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_a_flag_is_found_after_degenerate_text(name):
    text = DEGENERATE[name]() + "\n"
    write({name: text + ("x FLAG=true" if name.endswith(".sh") else "FLAG: true")})
    assert scan_recipes(name).findings[-1].line == text.count("\n") + 1


def test_an_interpolation_that_never_ends_is_a_finding(places):
    assert places({"a.json": '{"FLAG": "${' + " " * 1_000_000 + '"}'}) == ["a.json:1"]


def test_variables_expand_to_a_bounded_multiple_of_the_script():
    script = "A=" + "x" * 10_000 + "\nrun " + "$A" * 10_000
    assert sum(len(word) for words in commands(script) for word in words) < 102 * len(script)


@pytest.mark.parametrize(
    ("value", "found"),
    [("'+FLAG=${.v}'", True), ("{FLAG: '${..v}'}", True), ("{FLAG: '${v}'}", False)],
)
def test_a_relative_value_is_not_known_at_aliases_that_are_not_visited(places, value, found):
    uses = "".join(f"a{n}: {{v: {n == 99}, k: *x}}\n" for n in range(100))
    assert places({"a.yaml": f"x: &x {value}\nv: false\n{uses}"}) == ["a.yaml:1"] * found


def test_a_string_is_not_read_again_at_every_alias(places, monkeypatch):
    read, in_string = [], check.in_string
    monkeypatch.setattr(check, "in_string", lambda text: read.append(text) or in_string(text))
    assert places({"a.yaml": "a: &a +FLAG=true\nb: [" + "*a," * 1000 + "]"}) == ["a.yaml:1"]
    assert len(read) < 100


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", None, "No such file"),
        ("a.yaml", b"a: [", "line 1"),
        ("a.json", b"{", "line 1"),
        ("a.toml", b"a = = 1", "line 1"),
        ("a.sh", "x".encode("utf-16"), "utf-8"),
        ("a.yaml", b"defaults: gone.yaml", "gone.yaml, which is not a file"),
        ("a.yaml", b"defaults: a.yaml", "circle"),
        ("a.json", b"[" * 1_000_000, "recursion"),
        ("a.json", b"{}" + b"/* " * 1_000_000, "Extra data"),
        ("a.json", b'\\"' * 1_000_000, "line 1"),
        ("a.toml", b"a." * 1000 + b"a = 1", "200 parts"),
        ("a.toml", b"x = {" + b'"a" . ' * 1000 + b"a = 1}", "200 parts"),
        ("a.yaml", b"defaults: [" + b"_self_," * 1001 + b"]", "1000 entries"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_exits_2_and_the_others_are_still_checked(capsys, name, content, cause):
    write({"b.yaml": DROPS})
    if content:
        Path(name).write_bytes(content)
    assert main(["check", name, "b.yaml"]) == 2
    out, err = capsys.readouterr()
    assert out.startswith("b.yaml:2: ")
    assert f"Cannot check {name}: " in err
    assert cause in err


def test_the_function_raises_one_error_with_every_finding():
    write({"a.yaml": DROPS, "b.sh": "t.py preserve_thinking=False", "ok.yaml": KEEPS})
    check_recipes("ok.yaml")
    with pytest.raises(HistoryFlagError, match=r"(?s)a\.yaml:2: .*b\.sh:1: .*offline fine-tuning"):
        check_recipes("a.yaml", Path("b.sh"), "ok.yaml")


def test_the_function_does_not_pass_a_file_that_it_cannot_read():
    with pytest.raises(InvalidRequestError, match=r"Cannot check gone\.yaml"):
        check_recipes("gone.yaml")
