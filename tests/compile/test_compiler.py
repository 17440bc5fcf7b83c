import infopt
from infopt.artifact.folder import Artifact
from infopt.calibration.data import Calibration
from infopt.compile.compiler import Compilation
from infopt.compile.pipeline.base import Pass, Stage
from tests.tiny import tiny_model


def test_the_encoding_reaches_the_calibration_file(llama, tmp_path):
    (tmp_path / "text.txt").write_text(text := "Příliš žluťoučký kůň", encoding="cp1250")
    compilation = Compilation(source=llama, calibration=tmp_path / "text.txt", encoding="cp1250")
    assert [row for _, row in compilation._calibration._rows] == [row for _, row in Calibration([text])._rows]


def test_cpu_targets_are_built_for_the_result_alone(tmp_path):
    source, seen = tiny_model(num_hidden_layers=1), []

    class Builds(Pass):
        name, stage = "builds", Stage.DRAFTING

        def run(self, program, context):
            helper = context.compile(program)
            seen.extend(helper._artifact.build_labels)
            return {}

    infopt.optimize(source, [Builds()], cpu=["x86-64-v2"]).save(tmp_path)
    assert (seen, Artifact.open(tmp_path).build_labels) == (["tvm"], ["tvm", "tvm-x86-64-v2"])
