"""spin searches every state of the models in models/, and finds the fault once a key step goes."""

import shutil
import subprocess

import pytest
from support import TESTS

pytestmark = pytest.mark.slow

MODELS = TESTS / "models"
# spin looks either for processes that block for ever, or for ones that loop for ever.
MAY_LOOP = {"lock", "pins"}
LOOPS = "non-progress cycle"

# For each key step: its model, its text, what takes its place, and part of what spin then reports.
KEY_STEPS = {
    "probing the holder": ("lock", ":: is_alive(seen) ->", ":: false ->", "inside"),
    "taking over": ("lock", ":: replace(seen, me);", ":: false;", LOOPS),
    "comparing as it takes over": ("lock", ":: replace(seen, me);", ":: holder = me;", "inside"),
    "marking the damage": ("lock", "damaged = true", "skip", "half_done"),
    "the gate": ("gate", "!held(gate, mine) ->", "", "name=="),
    "checking the link": ("gate", ":: is_linked && stage[mine] == 0", ":: !stage[mine]", "name=="),
    "looking again under the gate": ("gate", "take_gate(); is_live();", "take_gate();", "life"),
    "dropping life before probing": (
        "gate",
        "life[me] = false; remove_if_stale()",
        "live = life[(me + 1) % 3] || life[(me + 2) % 3];"
        "if :: !live -> life[me] = false; remove_if_stale() :: else fi",
        "any_killed",
    ),
    "probing life before the header": (
        "gate",
        "live = held(life, mine); live = stage[mine] != DESTROYED && (live || is_kept(mine))",
        "live = is_kept(mine); live = stage[mine] != DESTROYED && (live || held(life, mine))",
        "persistent",
    ),
    "probing the pin": ("pins", "is_free = pinned != buffer", "is_free = true", "committed[seen]"),
    "clearing the stamp before probing": (
        "pins",
        "stamp[buffer] = 0; is_free = pinned != buffer",
        "is_free = pinned != buffer; stamp[buffer] = 0",
        "committed[seen]",
    ),
    "reading the head before the stamp": (
        "pins",
        "latest = version; seen = stamp[buffer]",
        "seen = stamp[buffer]; latest = version",
        "committed[seen]",
    ),
    "stamping in repair": ("pins", "!copy_on_read -> stamp[current] = version", "true", LOOPS),
    "the reader's repair": ("pins", "-> lock(); unlock()", "-> skip", LOOPS),
    "undoing": ("pins", "value[current] = undo_value;", "", "committed[version]"),
    "copying a kept array": ("arena", "find_block(); memory[block] = batch  //", "//", "memory"),
    "sparing what is viewed": ("arena", "!has((leased | forked), block)", "true", "view"),
    "waiting for a child": (
        "arena",
        "awaiting = awaiting | bit",
        "unwanted = unwanted | bit",
        "child_views",
    ),
    "emptying before returning": (
        "arena",
        "memory[block] = 0; give(true);",
        "give(true); memory[block] = 0;",
        "view",
    ),
    "freeing after a death": ("arena", "-> memory[block] = 0 :: else", "-> skip :: else", "[3]"),
}


def search(model, text, folder, optimization):
    """What spin's verifier prints."""
    if not shutil.which("spin"):
        pytest.fail("the models need spin: apt-get install spin", pytrace=False)
    shutil.copy(MODELS / "kill.pml", folder)
    (folder / "model.pml").write_text(text)
    define, options = ("-DNP", ["-l"]) if model in MAY_LOOP else ("-DSAFETY", [])
    # Partial order reduction is unsound where a rendezvous interrupts a process, as a kill does.
    build = ["cc", "-w", optimization, "-DNOREDUCE", define, "pan.c", "-o", "pan"]
    for command in (["spin", "-a", "model.pml"], build, ["./pan", "-n", "-w22", *options]):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("model", sorted({path.stem for path in MODELS.glob("*.pml")} - {"kill"}))
def test_no_state_of_a_model_breaks_its_promises(model, tmp_path):
    report = search(model, (MODELS / f"{model}.pml").read_text(), tmp_path, "-O1")
    assert ", errors: 0\n" in report, report
    assert "Full statespace search" in report
    for cut_short in ("Search not completed", "max search depth too small", "out of memory"):
        assert cut_short not in report
    assert model in {step[0] for step in KEY_STEPS.values()}


@pytest.mark.parametrize("step", KEY_STEPS)
def test_a_model_fails_without_a_key_step(step, tmp_path):
    model, old, new, expected = KEY_STEPS[step]
    text = (MODELS / f"{model}.pml").read_text()
    assert text.count(old) == 1
    report = search(model, text.replace(old, new), tmp_path, "-O0")
    faults = [line for line in report.splitlines() if line.startswith("pan:1: ")]
    assert faults, report
    assert expected in faults[0]
