"""Takes the work of an exact division out of the time loop, where the divisor is constant."""

import dataclasses
import re

import torch

from snncore.backends.contract import Job
from snncore.program.plan import Block, Statement

# Other GPUs run float64 some 32 times slower, and are better off dividing. The architecture does
# not tell: an H800 and an H20 are sm_90 too.
_FAST_IN_FLOAT64 = re.compile(r"\b(A30|A100|A800|H100|G?H200|G?B200)\b")


def with_inverted_divisors(job: Job) -> Job:
    """Return the `job` with its constant divisors inverted once, as two more operations to print.

    `invert(b)` is `1 / b` as a float64, and `times_inverse(a, r)` is `a * r` computed in float64.
    That product rounds to exactly the float32 `a / b`: it is off by 2^-52 at most, and a quotient
    of two float32 numbers is never within 2^-49 of a tie. A GPU's own exact division takes four
    times the instructions, and far more when `a` is 0.

    Example:
        >>> from snncore.testing import training_jobs
        >>> x = torch.empty(4, 8, device="meta")
        >>> job, _ = training_jobs(snncore.LIF(), x, torch.device("cuda"))
        >>> plan = snncore.plugin.with_inverted_divisors(job).plan
    """
    plan = job.plan
    is_known = job.device.type == "cuda" and torch.cuda.is_available()
    if job.dtype != torch.float32 or (
        is_known and not _FAST_IN_FLOAT64.search(torch.cuda.get_device_name(job.device))
    ):
        return job
    constant = {argument.name for argument in job.constants} | {line.target for line in plan.setup}
    constant -= {line.target for line in plan.step}
    inverses: dict[str, Statement] = {}

    def rewrite(line: Statement) -> Statement:
        if line.op != "div" or not line.exact or line.args[1] not in constant:
            return line
        dividend, divisor = line.args
        inverses[divisor] = Statement(f"{divisor}_inverse", "invert", (divisor,))
        return Statement(line.target, "times_inverse", (dividend, inverses[divisor].target))

    step: Block = tuple(map(rewrite, plan.step))
    replay: Block = tuple(map(rewrite, plan.replay))
    setup = (*plan.setup, *inverses.values())
    return dataclasses.replace(
        job, plan=dataclasses.replace(plan, setup=setup, step=step, replay=replay)
    )
