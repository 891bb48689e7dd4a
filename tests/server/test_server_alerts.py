from stallwatch_server.store.records.server_alerts import tell_whether_behind
from support.post import Post


def say(post, is_behind, server="head-1"):
    post.store.write(tell_whether_behind, server, is_behind, "It is <40 s> late.", post.now)
    post.wait(1)


def test_each_episode_of_each_server_is_told_once(store, cleanup):
    post = Post(store, cleanup)
    slack, hook = post.slack(), post.webhook(severity="critical")
    team = post.webhook("team", projects=["vision"])
    for is_behind in (False, True, True):
        say(post, is_behind)
    say(post, True, "head-2")
    for is_behind in (False, False, True):
        say(post, is_behind)
    assert [(message["event"], message["server"]) for message in hook.messages] == [
        ("behind", "head-1"),
        ("behind", "head-2"),
        ("caught_up", "head-1"),
        ("behind", "head-1"),
    ]
    assert hook.messages[0]["run"]["name"] == "Stallwatch on head-1"
    assert slack.messages[0]["text"].splitlines() == [
        ":warning: *Stallwatch on head-1*: "
        "The server is behind, so its verdicts and alerts may be late",
        "It is &lt;40 s&gt; late.",
        "<http://sw/|Open in Stallwatch>",
    ]
    assert not team.tries


def test_every_route_hears_if_all_are_limited_to_projects(store, cleanup):
    post = Post(store, cleanup)
    teams = [post.webhook(name, projects=[name]) for name in ("vision", "speech")]
    say(post, True)
    assert [len(team.messages) for team in teams] == [1, 1]
