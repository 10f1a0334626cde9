"""The sandbox that tests use. The benchmark uses the plain one, which has the real limits and the real start-up."""

import subprocess
import time

import clock
import forks
import launcher_cache
from sandbox import HELPERS, Sandbox, with_text

# Limits under which no outcome depends on how busy the machine is. At each of them, the product breaks off.
UNHURRIED_SECONDS = {
    "EVENT_SECONDS": 300,
    "HANDLER_SECONDS": 100,
    "BUSY_SECONDS": 60,
    "CHECK_SECONDS": 60,
    "CHECKPOINT_SECONDS": 60,
    "COPY_SECONDS": 60,
    "GIT_SECONDS": 60,
    "HOLD_SECONDS": 60,
    "IMPORT_BATCH_SECONDS": 60,
    "IMPORT_SECONDS": 60,
    "MEASURE_SECONDS": 60,
    "NAMING_SECONDS": 60,
    "LAST_WORD_SECONDS": 60,
    "QUICK_STEP_SECONDS": 60,
}
SERVER = f"""
sys.path.append({str(HELPERS)!r})
sys.dont_write_bytecode = True
import fork_server
exec(fork_server.serve())
fork_server.leave(hooks.main())
"""
# Python reads these only as it starts.
START_UP_VARIABLES = ("LANG", "LC_", "LOCPATH", "TZ", "LD_")
SERVERS_ENV = {"LANG": "C.UTF-8"}


def unhurried(real_limits=()):
    return {name: seconds for name, seconds in UNHURRIED_SECONDS.items() if name not in real_limits}


class SteadySandbox(Sandbox):
    """The product runs out of time only where a test says so, and `run` forks it rather than start Python."""

    real_limits = ()  # The names of those that are to stay as the product has them.
    has_real_clock = False  # Otherwise, for the rules on who made a change, time passes only in `wait`.
    may_fork = True  # A test of start-up or of imports switches this off.
    # The product cannot tell whether a file was written just before an event or just after. Tests count on this much
    # time passing first, as it does while Python starts.
    start_seconds = 0.025

    def __init__(self, root, bytecode):
        super().__init__(root, bytecode)
        self.pauses = self.write(self.root / "pauses", "")

    def wait(self, seconds):
        clock.wait(self.pauses, seconds)

    def clock_source(self):
        return "" if self.has_real_clock else clock.SECONDS_BETWEEN.format(path=str(self.pauses))

    def whole_prelude(self, prelude):
        own_clock = self.clock_source() and self.clock_source() + "hooks.seconds_between = seconds_between"
        return f"vars(hooks).update({unhurried(self.real_limits)})\n{own_clock}\n{super().whole_prelude(prelude)}"

    def prepare_for_client(self):
        launcher_cache.provide(self, unhurried(self.real_limits), self.has_real_clock)

    def start(self, arguments, prelude, stdin=b"", env=None, cwd=None, **options):
        whole_env = self.env_with(env)
        start_up_env = {name: value for name, value in whole_env.items() if name.startswith(START_UP_VARIABLES)}
        if options or not self.may_fork or start_up_env != SERVERS_ENV:
            return super().start(arguments, prelude, stdin=stdin, env=env, cwd=cwd, **options)
        request = {
            "arguments": list(map(str, arguments)),
            "env": {name: str(value) for name, value in whole_env.items()},
            "cwd": str(cwd or self.usual_folder()),
            "prelude": self.whole_prelude(prelude),
        }
        time.sleep(self.start_seconds)
        with forks.server(self.runner(SERVER), SERVERS_ENV) as server:
            outcome = server.run(request, stdin if isinstance(stdin, bytes) else stdin.encode(), self.timeout)
        return with_text(subprocess.CompletedProcess(arguments, *outcome))
