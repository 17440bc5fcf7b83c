"""A pass in a package of its own. It removes one attention or MLP sublayer, and with it that share of the work.

    pip install ./examples/drop_sublayer
    infopt compile HuggingFaceTB/SmolLM2-135M-Instruct -o shorter --passes drop-sublayer:which=25.attn,quantize

In Python it needs no installing: `infopt.optimize(model, passes=[DropSublayer(which="25.attn"), "quantize"])`.
"""

from infopt.passes import Context, Pass, Record, Stage

from infopt.errors import unknown
from infopt.ir import Program, sublayers


class DropSublayer(Pass):
    """Remove one sublayer, with no repair."""

    name = "drop-sublayer"
    stage = Stage.STRUCTURE

    which: str
    """A layer, counted from zero, and a kind: 3.attn or 3.mlp."""

    def check(self, program: Program) -> None:
        names = [sublayer.name for sublayer in sublayers(program.main)]
        if self.which not in names:
            raise unknown("sublayer", self.which, names)

    def run(self, program: Program, context: Context) -> Record:
        (sublayer,) = (each for each in sublayers(program.main) if each.name == self.which)
        (stream,) = (value for value in sublayer.join.all_input_nodes if value is not sublayer.nodes[-1])
        sublayer.join.replace_all_uses_with(stream)  # What nothing reads any more is dropped after the pass.
        return {"removed": self.which}
