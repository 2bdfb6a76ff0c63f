"""The cluster page."""

import re
import signal

from playwright.sync_api import expect

from tests.support.browsing import printed_link
from tests.support.parrot import save_parrot


def test_a_killed_worker_costs_a_pause_and_the_cluster_page_follows(chat, shared):
    workers = {name: shared.add_mimic(name, "pair") for name in ("left", "right")}
    chat.link("Cluster").click()
    for name in workers:
        expect(chat.card(name).locator(".badge")).to_have_text("ready")
    chat.new_chat()
    chat.pick("pair")
    chat.send("Before[[killed]] and after")
    expect(chat.answer).to_have_text("Before")

    chat.link("Cluster").click()
    victim = chat.page.locator(".worker", has_text="1 of 16 running").get_by_role("heading").inner_text()
    workers.pop(victim).signal_all(signal.SIGKILL)
    (heir,) = workers
    expect(chat.card(victim).locator(".badge")).to_have_text("lost")
    expect(chat.card(heir)).to_contain_text("1 of 16 running")
    for news in (f"Worker {heir} at", f"Worker {victim} is lost", f"1 request moves from worker {victim}"):
        expect(chat.section("Recent events")).to_contain_text(news)
    shared.open_gate("killed")
    expect(chat.card(heir)).to_contain_text("0 of 16 running")
    expect(chat.section("Traffic").locator(".dots")).to_have_attribute("d", re.compile(r"^(M[\d.]+,[\d.]+h0)+$"))
    chat.check_accessibility()

    chat.button(f"Drain {heir}").click()
    chat.button("Drain", chat.dialog).click()
    assert workers[heir].process.wait(60) == 0
    chat.page.go_back()
    expect(chat.answer).to_have_text("Before and after")
    expect(chat.reply).to_contain_text(f"Moved from {victim} to {heir} mid-reply")


def test_an_admin_signs_in_and_adds_a_machine_a_model_and_a_key(tab, own):
    link = printed_link(own.start_controller().controller)
    expect(tab.open(link).heading("No workers yet")).to_be_visible()
    assert tab.page.url == f"{own.url}/#/cluster"
    joining = own.admin("GET", "join-token").json()
    expect(tab.section("Workers")).to_contain_text("--join-token ••••••••")
    tab.button("Copy the command").click()
    assert tab.clipboard() == joining["command"]
    assert tab.complaints == []
    tab.expected += ["status of 400", "status of 401"]

    own.join("box")
    tab.button("Add a model").click()
    tab.fill_dialog("Add", {"Model": str(own.folder / "missing"), "Name": "team/polly"})
    expect(tab.dialog.locator(".dialog-trouble")).to_contain_text("missing")
    tab.fill_dialog("Add", {"Model": str(save_parrot(own.folder / "model", "hi"))})
    expect(tab.section("Models").get_by_role("row", name="team/polly")).to_contain_text(re.compile("ready.*1 of 1"))
    expect(tab.card("box")).to_contain_text("Memory reserved")

    tab.button("Create a key").click()
    expect(tab.dialog).to_contain_text("every caller needs one")
    tab.fill_dialog("Create", {"Name": "ada", "Requests a minute": "60"})
    tab.button("Copy the key").click()
    headers = {"x-api-key": tab.clipboard()}
    tab.button("Done").click()
    assert own.ask("team/polly", tokens=7, headers=headers).status_code == 200
    tab.button("Dark theme").click()
    tab.page.reload()
    row = tab.section("Keys").get_by_role("row", name="ada")
    expect(row.get_by_role("cell")).to_contain_text(["60 requests a minute", "active", "1", "1", "7"])
    assert ',"team/polly",1,1,7,0' in tab.downloaded(tab.button("Download the usage as CSV")).read_text()
    tab.page.set_viewport_size({"width": 380, "height": 2600})
    tab.check_fit()
    tab.check_accessibility()

    tab.button("Revoke ada").click()
    tab.button("Revoke", tab.dialog).click()
    expect(row).to_contain_text("revoked")
    assert own.ask("team/polly", headers=headers).status_code == 401
    tab.button("Remove team/polly").click()
    tab.button("Remove", tab.dialog).click()
    expect(tab.section("Models")).to_contain_text("No models yet")

    tab.button("Sign out").click()
    tab.page.goto(link)
    expect(tab.alert).to_contain_text("has been used")
    entry = tab.page.get_by_label("Admin key")
    entry.fill("wrong")
    entry.press("Enter")
    expect(tab.alert.last).to_contain_text("not this cluster's admin key")
    entry.fill(own.admin_key)
    entry.press("Enter")
    expect(tab.card("box")).to_be_visible()
    assert own.admin_key not in own.controller.output

    tab.expected.append("net::ERR_")
    with tab.page.expect_event("requestfailed", lambda request: request.url.endswith("/join-token")):
        own.controller.signal_all(signal.SIGKILL)
    expect(tab.alert).to_contain_text("Connection lost")
    tab.button("Copy the command").click()
    assert tab.clipboard() == joining["command"]
    tab.button("Sign out").click()
    expect(entry).to_be_visible()
    expect(tab.alert).to_have_count(0)
