"""Compares ChainzRule with baselines on one table, with equal splits and tuning. See docs/study.md."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.chainzrule.study.models import MODELS
    from tilefuse.chainzrule.study.report import Study
    from tilefuse.chainzrule.study.running import study

__all__ = ["MODELS", "Study", "study"]
