"""A Transformers Trainer that saves exact fp32 weights, and resumes under any engine and number of ranks."""

import transformers

from mastercopy.hf.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]

# Private Trainer methods that `TrainerMixin` overrides or calls. If one were renamed, our override would never run.
_PRIVATE_METHODS = (
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
)

if _missing := [name for name in _PRIVATE_METHODS if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"mastercopy.hf needs Trainer.{_missing[0]}, which Transformers {transformers.__version__} lacks. "
        "Install the version that mastercopy's 'hf' extra asks for."
    )
