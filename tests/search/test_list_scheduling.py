"""List scheduling gives a whole table, whatever the stages' times and memory."""

import random

from stageplan.plan.stage import StageSeconds
from stageplan.search.outer.custom.list_scheduling import Load, Pipeline, Policy, list_schedule
from tests.support.forcing import random_order


def test_every_pass_is_scheduled_also_where_a_stage_opens_after_all_its_inputs_have_come():
    draw = random.Random(0)
    for _ in range(300):
        submeshes, microbatches = draw.randint(2, 4), draw.randint(1, 5)
        homes = [*range(submeshes), *draw.choice([(), range(submeshes), reversed(range(submeshes))])]
        seconds = [
            StageSeconds(
                forward_seconds=draw.random(),
                backward_seconds=1 + draw.random(),
                weight_seconds=draw.choice([0, 3 * draw.random()]),
                send_seconds=draw.choice([0, draw.random()]),
                opening_seconds=(opening := draw.choice([0, 20 * draw.random()])),
                update_seconds=opening,
            )
            for _ in homes
        ]
        loads, room = [Load(draw.random(), draw.random()) for _ in homes], [draw.uniform(0, 6)] * submeshes
        seed = random_order(draw, len(homes), microbatches, splits=False)
        policy = Policy(draw.random() < 0.5, draw.random() < 0.3, draw.choice([1, 3]), draw.choice([1, 3]))
        _, order = list_schedule(Pipeline(seconds, loads, homes, room, microbatches, 0.5, seed), policy)
        for microbatch in range(microbatches):
            way = [stage for stage, kind, number in order if kind != "W" and number == microbatch]
            assert way == [*range(len(homes)), *reversed(range(len(homes)))]
        kinds = "".join(kind for _, kind, _ in order)
        assert kinds.count("F") == kinds.count("B") + kinds.count("W") == len(homes) * microbatches
