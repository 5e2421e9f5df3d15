"""What operators do to a few runs that share a remote folder, in any order.

The runs are real: the step loop, the checks before a start, uploads and retention. The model beside them knows what
each run's weights were at each of its steps, which checkpoints it must have, and which run owns the folder.
"""

import contextlib
import copy
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import xxhash
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from k3train.checkpoint.store.catalog import Catalog
from k3train.errors import InputError
from k3train.oncall import control
from k3train.oncall.rollback import roll_back
from k3train.rundir import RunDir
from tests.support.outages import make_reachable, make_unreachable
from tests.support.training import adopt, contents, resume, saved_steps, start

MOST_RUNS = 3
KEEP = 2
any_run = st.integers(0, MOST_RUNS - 1)
any_checkpoint = st.integers(0, 5)


@dataclass(eq=False)
class Model:
    folder: Path
    uses_remote: bool = True
    is_copy: bool = False  # Of a run that used the remote folder.
    step: int = 0
    weights: dict = field(default_factory=dict)  # Their hash after each step.
    shared: set = field(default_factory=set)  # The checkpoints that it must have.
    permanent: set = field(default_factory=set)  # Milestones and pins.
    interval: int | None = None


def log_weights(file, module):
    """Writes down the weights that each step begins and ends with."""
    optim_step = module.optim_step

    def digest():
        return xxhash.xxh3_64_hexdigest(module.model.weights["lm_head.weight"].data.numpy().tobytes())

    def logging_step(*arguments):
        before = digest()
        line = optim_step(*arguments)
        with open(file, "a") as stream:
            print(json.dumps([line["step"], before, digest()]), file=stream)
        return line

    module.optim_step = logging_step


class Operators(RuleBasedStateMachine):
    def __init__(self, config_of):
        super().__init__()
        self.config_of = config_of
        self.root = Path(tempfile.mkdtemp(prefix="k3-operators-"))
        self.remote = self.root / "remote"
        self.is_reachable = True
        self.runs = []
        self.owner = None
        self.uploaded = {}  # The checkpoints that the remote folder must have, each with the hash of its weights.
        self.marked = set()  # The milestones and pins that the remote folder has heard of.
        self.names = 0

    def teardown(self):
        shutil.rmtree(self.root)

    def pick(self, index):
        return self.runs[index % len(self.runs)]

    def new_folder(self):
        self.names += 1
        return self.root / f"run-{self.names}"

    def may_use_remote(self, run):
        return run.uses_remote and not run.is_copy and self.owner in (None, run)

    @contextlib.contextmanager
    def acting(self, run):
        """Nothing may change in other runs' directories, nor in a remote folder that is not this run's."""
        folders = [other.folder for other in self.runs if other is not run]
        if self.is_reachable and not self.may_use_remote(run):
            folders.append(self.remote)
        before = list(map(contents, folders))
        yield
        assert list(map(contents, folders)) == before

    def train(self, run, command, steps):
        """Runs `command` for so many more steps, and checks what it began from."""
        log = self.root / "weights.jsonl"
        log.write_text("")
        timeout = 60 if self.is_reachable else 0.05
        overrides = f"train.steps={run.step + steps}", f"checkpoint.remote_timeout_seconds={timeout}"
        assert command(*overrides, prepare=partial(log_weights, log)) == 0
        for line in log.read_text().splitlines():
            step, before, after = json.loads(line)
            assert step == run.step + 1, "it did not go on from its own newest step"
            assert run.weights.setdefault(run.step, before) == before, "it loaded other weights than its own"
            run.step = step
            run.weights[step] = after
            run.shared.add(step)
            if run.interval and step % run.interval == 0:
                run.permanent.add(step)
        self.retain(run, KEEP)
        self.upload(run)

    def retain(self, run, keep):
        run.shared = set(sorted(run.shared)[-keep:]) | (run.shared & run.permanent)

    def upload(self, run):
        if self.is_reachable and self.may_use_remote(run):
            self.owner = run
            permanent = {
                step for step in self.uploaded if step in run.permanent and self.uploaded[step] == run.weights[step]
            }
            self.uploaded = {step: run.weights[step] for step in run.shared | permanent}
            self.marked = set(run.permanent)

    def train_if_allowed(self, run, command, steps):
        is_foreign = self.is_reachable and self.owner not in (None, run)
        with self.acting(run):
            if run.uses_remote and (run.is_copy or is_foreign):
                with pytest.raises(InputError, match=r"another run|is a copy of"):
                    command()
                return False
            self.train(run, command, steps)
            return True

    @initialize(interval=st.sampled_from([None, 2]), outage=st.booleans())
    def begin(self, interval, outage):
        if outage:
            self.lose_or_regain_the_remote()
        self.train_a_new_run(interval)
        self.train_a_new_run(None)  # It is refused, unless the outage hides that the folder is taken.

    @precondition(lambda self: len(self.runs) < MOST_RUNS)
    @rule(interval=st.sampled_from([None, 2]))
    def train_a_new_run(self, interval):
        run = Model(self.new_folder(), interval=interval)
        usual = [f"checkpoint.remote={self.remote}", f"run.seed={self.names}", "optim.schedule=constant"]
        saving = ["checkpoint.every_steps=1", f"checkpoint.keep={KEEP}", f"checkpoint.keep_every_steps={interval or 0}"]

        def command(*overrides, **options):
            return start(self.config_of(run.folder, *usual, *saving, *overrides), **options)

        if self.train_if_allowed(run, command, 3):
            self.runs.append(run)

    @rule(index=any_run, change=st.sampled_from(["nothing", "rate", "milestones", "remote"]), steps=st.integers(1, 3))
    def resume_with_changes(self, index, change, steps):
        run = self.pick(index)
        before = run.uses_remote, run.interval
        overrides = []
        if change == "rate":
            self.names += 1
            overrides = [f"optim.lr={1e-3 / self.names}"]
        elif change == "milestones":
            run.interval = None if run.interval else 3
            overrides = [f"checkpoint.keep_every_steps={run.interval or 0}"]
        elif change == "remote" and (run.shared or not run.uses_remote):
            run.uses_remote = not run.uses_remote
            overrides = [f"checkpoint.remote={self.remote if run.uses_remote else 'null'}"]
        if not (run.shared or run.step == 0 or (self.is_reachable and self.owner is run)):
            run.uses_remote, run.interval = before
            return  # Its only checkpoint is out of its reach.
        if not self.train_if_allowed(run, partial(resume, run.folder, *overrides), steps):
            run.uses_remote, run.interval = before

    @rule(index=any_run)
    def train_another_experiment_in_its_place(self, index):
        run = self.pick(index)
        before = contents(run.folder)
        if run.shared:
            with self.acting(run), pytest.raises(InputError, match="another experiment"):
                start(self.config_of(run.folder, "run.seed=999", "train.steps=999"))
        assert contents(run.folder) == before

    @precondition(lambda self: len(self.runs) < MOST_RUNS)
    @rule(index=any_run, takes_its_place=st.booleans())
    def copy_a_run(self, index, takes_its_place):
        run = self.pick(index)
        twin = copy.deepcopy(run)
        twin.is_copy = run.uses_remote
        twin.folder = shutil.copytree(run.folder, self.new_folder())
        self.runs.append(twin)
        if takes_its_place:
            place = run.folder
            run.folder = run.folder.rename(self.new_folder())
            twin.folder = twin.folder.rename(place)

    @rule(index=any_run)
    def move_a_run(self, index):
        run = self.pick(index)
        run.folder = run.folder.rename(self.new_folder())

    @precondition(lambda self: len(self.runs) < MOST_RUNS and self.is_reachable and self.uploaded)
    @rule()
    def adopt_the_remote(self):
        step = max(saved_steps(self.remote))
        run = Model(self.new_folder(), step=step, weights=dict(self.uploaded))
        run.permanent = self.owner.permanent & self.marked & set(self.uploaded)
        self.owner = run
        self.runs.append(run)
        with self.acting(run):
            self.train(run, partial(adopt, self.remote, run.folder, "checkpoint.keep_every_steps=0"), 1)

    @rule(index=any_run, which=any_checkpoint)
    def roll_a_run_back(self, index, which):
        run = self.pick(index)
        if not (earlier := sorted(run.shared)[:-1]):
            return
        to = earlier[which % len(earlier)]
        with self.acting(run):
            roll_back(RunDir(run.folder), to, (to + 1, to + 1), "a test", 5, print)
        run.step = to
        run.shared = {step for step in run.shared if step <= to}
        run.permanent = {step for step in run.permanent if step <= to}
        if self.is_reachable and self.may_use_remote(run):
            self.owner = run
            self.uploaded = {
                step: self.uploaded[step] for step in run.shared if self.uploaded.get(step) == run.weights[step]
            }

    @rule(index=any_run)
    def prune(self, index):
        run = self.pick(index)
        catalog = Catalog(str(run.folder), print)
        with self.acting(run):
            catalog.prune(catalog.config().checkpoint.model_copy(update={"keep": 1}), dry_run=False)
        self.retain(run, 1)
        if self.is_reachable and self.may_use_remote(run):
            kept = {max(self.uploaded, default=0), *run.permanent}
            self.uploaded = {step: weights for step, weights in self.uploaded.items() if step in kept}

    @rule(index=any_run, which=any_checkpoint, then_prunes=st.booleans())
    def pin(self, index, which, then_prunes):
        run = self.pick(index)
        if run.shared:
            step = sorted(run.shared)[which % len(run.shared)]
            with self.acting(run):
                Catalog(str(run.folder), print).pin(step, True)
            run.permanent.add(step)
            if self.is_reachable and self.may_use_remote(run):
                self.marked.add(step)
        if then_prunes:
            self.prune(index)

    @precondition(lambda self: self.is_reachable)
    @rule(index=any_run)
    def sync(self, index):
        run = self.pick(index)
        with self.acting(run):
            if run.uses_remote and not self.may_use_remote(run):
                with pytest.raises(InputError, match=r"another run|is a copy of"):
                    control.upload(RunDir(run.folder))
            else:
                control.upload(RunDir(run.folder))
                self.upload(run)

    @rule()
    def lose_or_regain_the_remote(self):
        (make_unreachable if self.is_reachable else make_reachable)(self.remote)
        self.is_reachable = not self.is_reachable

    @invariant()
    def every_checkpoint_that_should_exist_does(self):
        for run in self.runs:
            assert run.shared <= set(saved_steps(run.folder))
        if self.is_reachable:
            assert set(self.uploaded) <= set(saved_steps(self.remote))


@pytest.mark.slow
@pytest.mark.promise
def test_no_order_of_actions_loses_a_checkpoint_or_takes_anothers(config_of):
    """The examples are the same in every run. OPERATOR_EXAMPLES=300 tries that many new ones, and shrinks a failure."""
    more = int(os.environ.get("OPERATOR_EXAMPLES", 0))
    limits = settings(
        max_examples=more or 12,
        stateful_step_count=20,
        derandomize=not more,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if more else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(partial(Operators, config_of), settings=limits)
