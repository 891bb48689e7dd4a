import json
import platform
import subprocess

import stallwatch
from stallwatch._telemetry.git import commit_of
from support.basics import system_program


def test_facts_follow_the_live_process_and_hold_no_secret(sampling):
    variables = {
        "NCCL_DEBUG": "WARN",
        "NCCL_PLUGIN_TOKEN": "hidden-1",
        "TORCH_INDEX": "https://me:hidden-2@mirror/simple",
        "DATA_PASSWORD": "hidden-3",
        "UNRELATED": "hidden-4",
    }
    rank = sampling("hidden-3", "--api-key", "hidden-5", "caf\udce9", **variables)
    facts = rank.until(lambda seen: seen["facts"])["facts"]
    assert facts["command"][2:] == ["***", "--api-key", "***", "caf\\udce9"]
    assert facts["variables"]["NCCL_DEBUG"] == "WARN"
    assert facts["versions"]["python"] == platform.python_version()
    assert facts["versions"]["stallwatch"] == stallwatch.__version__
    assert "torch" not in facts["versions"]

    half_imported = "sys.modules['torch'] = sys.modules['torch.cuda'] = type(sys)('torch')"
    build = "sys.modules['torch.version'] = v = type(sys)('v'); v.__version__, v.cuda = '2.9', '12'"
    edit = "del os.environ['DATA_PASSWORD']; os.environ['CUDA_LAUNCH_BLOCKING'] = '1'"
    rank.do(f"{edit}; {half_imported}; {build}")
    later = rank.until(
        lambda s: s["facts"]["versions"]["cuda"] and s["facts"]["variables"]["CUDA_LAUNCH_BLOCKING"]
    )["facts"]
    assert later["versions"]["torch"] == "2.9"
    assert "hidden" not in json.dumps([facts, later])


def test_the_commit_is_the_one_git_names(tmp_path):
    program, main, linked = system_program("git", package="git"), tmp_path / "a", tmp_path / "b"

    def git(*words, folder=main):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output([program, *who, *words], cwd=folder, text=True).strip()

    (main / "src").mkdir(parents=True)
    git("init", "--quiet")
    assert commit_of(main) is None
    git("commit", "--allow-empty", "--no-gpg-sign", "--message=one")
    git("worktree", "add", "--quiet", linked)
    git("commit", "--allow-empty", "--no-gpg-sign", "--message=two", folder=linked)
    for change in (["status"], ["pack-refs", "--all"], ["checkout", "--quiet", "--detach"]):
        git(*change)
        assert commit_of(main / "src") == git("rev-parse", "HEAD")
        assert commit_of(linked) == git("rev-parse", "HEAD", folder=linked) != commit_of(main)
