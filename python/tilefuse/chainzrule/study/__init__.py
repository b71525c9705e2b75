"""ChainzRule beside its rivals on one table, with the same splits and tuning budget. See docs/study.md."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.chainzrule.study.models import MODELS
    from tilefuse.chainzrule.study.report import Study
    from tilefuse.chainzrule.study.running import study

__all__ = ["MODELS", "Study", "study"]
