"""Measures the report of a large job: its size, how soon it is usable, and how fast a module opens.

    .venv/bin/python scripts/benchmark_report.py [--ranks 8] [--ops 100000] [--dir DIR]

The job is real: DDP over gloo, on a very deep stack of the demo's blocks. Each rank has another sequence length, so no
two ranks have the same graph and none is stored for free. With --dir, the capture and the report stay there, and a
later run reuses what it finds.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

OPS_PER_BLOCK = 320
LOADS = 5
OPENED = 20

# From a click until the frame after the one that shows its result.
TIMED_CLICK = """async (element) => {
    const start = performance.now();
    element.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true }));
    while (document.querySelector("main").ariaBusy !== "false") await new Promise((done) => setTimeout(done));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""
# From the start of navigation until the first view has been painted.
FIRST_PAINT = """
    window.usableAt = new Promise((done) => new MutationObserver((_, observer) => {
        if (document.querySelector("main")?.ariaBusy !== "false") return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => done(performance.now())));
    }).observe(document, { attributeFilter: ["aria-busy"], subtree: true }));
"""


def train(folder: Path, ops: int) -> None:
    import torch
    import torch.distributed as dist

    import gradcapture
    from gradcapture.demo.choices import WIDTH
    from gradcapture.demo.model import MLP, Block

    dist.init_process_group("gloo")
    blocks = torch.nn.Sequential(*(Block(MLP()) for _ in range(-(-ops // OPS_PER_BLOCK))))
    model = torch.nn.parallel.DistributedDataParallel(blocks)
    optimizer = torch.optim.AdamW(model.parameters())
    with gradcapture.capture(model, dir=str(folder), formats=[], strict=True):
        model(torch.randn(1, 4 + dist.get_rank(), WIDTH)).square().mean().backward()
        optimizer.step()
    del model  # if DDP outlives the group, torch's gloo can deadlock as it is freed
    dist.destroy_process_group()


def prepare(folder: Path, ranks: int, ops: int) -> Path:
    from gradcapture.store.folder import load

    capture, report = folder / "capture", folder / "report.html"
    if not capture.exists():
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        job = [f"--nproc-per-node={ranks}", __file__, f"--train={capture}", f"--ops={ops}"]
        subprocess.run([sys.executable, *torchrun, *job], check=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    run = load(capture)
    print(f"capture: {len(run.ranks)} ranks, {len(run.graph().nodes):,} ops on the first", flush=True)
    if not report.exists():
        start = os.times()
        subprocess.run([sys.executable, "-m", "gradcapture", "report", capture, "-o", report], check=True)
        end = os.times()
        print(f"writing: {end.elapsed - start.elapsed:.0f} s, CPU {end.children_user - start.children_user:.0f} s")
    print(f"file: {report.stat().st_size / 1e6:.2f} MB", flush=True)
    return report


def show(title: str, times: list[float]) -> None:
    print(f"{title}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms, of {len(times)}", flush=True)


def measure(report: Path, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        print(f"Chromium {browser.version}, headless, 1440 x 900")
        for view in ("overview", "graph"):
            times = []
            for _ in range(LOADS):
                for context in browser.contexts:
                    context.close()
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(120_000)
                page.add_init_script(FIRST_PAINT)
                page.goto(f"{report.absolute().as_uri()}#view={view}")
                times.append(page.evaluate("() => window.usableAt"))
            show(f"usable, opened at the {view}", times)
        # The first closed box is one level further in each time, until a module has none inside.
        closed = [page.locator(f".phase.{phase} .group:not(.open) > .title").first for phase in ("forward", "backward")]
        show("open a module", [each.evaluate(TIMED_CLICK) for each in closed for _ in range(OPENED // 2)])
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--ops", type=int, default=100_000, help="at least this many on each rank")
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train, options.ops)
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        sys.exit("The benchmark needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        report = prepare(options.dir or Path(scratch), options.ranks, options.ops)
        before = os.getloadavg()[0]
        measure(report, chromium)
    print(
        f"{os.cpu_count()} cores; load average {before:.1f} before the page was timed, {os.getloadavg()[0]:.1f} after"
    )


if __name__ == "__main__":
    main()
