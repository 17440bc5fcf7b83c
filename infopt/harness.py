"""lm-evaluation-harness's command line, with infopt's model registered.

python -m infopt.harness --model infopt --model_args path=DIR --tasks hellaswag
"""

from infopt.measure.harness import HarnessModel

__all__ = ["HarnessModel"]

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
