"""DDP, FSDP2 and DTensor on two ranks."""

from concurrent.futures import ThreadPoolExecutor

from tests.hybrid.pytorch import WAYS
from tests.support import HAS_GPU, run_python, runs_triton

pytestmark = runs_triton
CHECKS = "compiled", "ddp", "fsdp2", "tensor_parallel"


def test_two_ranks(tmp_path):
    def run_rank(rank):
        return run_python(
            ["-m", "tests.hybrid.ranks", str(rank), str(tmp_path / "store")],
            timeout=300,
            TRITON_INTERPRET=None if HAS_GPU else 1,
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
        )

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(run_rank, range(2)))
    for rank in ranks:
        passed = [line for line in rank.stdout.splitlines() if line.endswith("passed")]
        expected = [f"{name} {way}: passed" for name in CHECKS for way in WAYS]
        assert passed == [*expected, "ddp converted: passed", "fsdp2 converted: passed"], (
            rank.stderr
        )
        assert rank.returncode == 0, rank.stderr
