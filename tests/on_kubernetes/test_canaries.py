"""A canary and one-off tasks, as pods."""

from changeover import api

FIELDS = {
    "instances": 2,
    "sla": {"count": 1},
    "kill_grace": "1s",
    "canary": {"steps": [{"instances": 1, "hold": "manual"}]},
}


def test_a_canary_holds_is_aborted_and_is_promoted_and_one_offs_run(site):
    def greetings():
        variables = (pod["spec"]["containers"][0]["env"] for pod in site.pods())
        return sorted(v["value"] for env in variables for v in env if v["name"] == "GREETING")

    site.deploy("one", **FIELDS)
    site.apply("two", **FIELDS)
    site.says("web", "until `changeover promote web`")
    assert greetings() == ["one", "one", "two"]
    site.run("abort", "web")
    site.until(lambda: greetings() == ["one", "one"])
    assert "was aborted" in site.run("wait", "web", status=1)

    site.apply("three", **FIELDS, before_rollout={"command": 'test "$GREETING" = three'})
    site.says("web", "until `changeover promote web`")
    site.run("promote", "web", "--wait")
    site.until(lambda: greetings() == ["three", "three"])

    assert site.run("run", "web", "--", "sh", "-c", "echo $GREETING") == "three\n"
    site.run("run", "web", "--", "sh", "-c", "exit 7", status=7)
    listed = site.deployment.client.one_offs.ListOneOffs(api.ListOneOffsRequest(app="web"))
    assert sorted(each.exit_status for each in listed.one_offs) == [0, 0, 7]
