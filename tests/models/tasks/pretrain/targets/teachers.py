from metaloom.models.tasks.pretrain.objectives.registry import OBJECTIVES


def build_target(name, config):
    return OBJECTIVES[name].load_teacher(config, patch=32)
