"""The executor as a plugin for `thunder.compile`."""

from thunder.core.recipe import Plugin
from thunder.extend import Executor
from thunder.plugins import register_plugin

from thunder_lossfuse._executor import lossfuse_ex


class LossFusePlugin(Plugin):
    """Puts `lossfuse_ex` ahead of a recipe's executors: `thunder.compile(model, plugins=[LossFusePlugin()])`."""

    def setup_executors(self) -> list[Executor]:
        return [lossfuse_ex]


register_plugin("lossfuse", LossFusePlugin)
