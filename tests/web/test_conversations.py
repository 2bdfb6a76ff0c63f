"""Conversations: their settings, versions, search, import and export, in one tab and in two."""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browsing import Tab

RELEASE = Path(__file__).with_name("release")
WRITE_STORAGE = """({version, conversations, local}) => new Promise((done) => {
    Object.assign(localStorage, local);
    const opening = indexedDB.open("muster", version);
    opening.onupgradeneeded = () => {
        const table = opening.result.createObjectStore("conversations", {keyPath: "id"});
        for (const conversation of conversations) table.put(conversation);
    };
    opening.onsuccess = () => done(opening.result.close());
})"""


def check_release_conversation(tab):
    tab.page.get_by_role("link", name="Pondering").click()
    expect(tab.replies.locator("> .markdown")).to_have_text(["Grüße, 世界", "Second"])
    expect(tab.page.get_by_role("img", name="dot.png")).to_have_js_property("naturalWidth", 4)
    expect(tab.replies.first).to_contain_text("Thought for")
    expect(tab.replies.first).to_contain_text("first · mimic")
    expect(tab.reply).to_contain_text("Stopped")
    whole, again = json.loads((RELEASE / "export.json").read_text()), tab.exported_all()
    for export in (whole, again):
        export["conversations"].sort(key=lambda conversation: conversation["id"])
    assert again == whole
    tab.button("Previous version").click()
    expect(tab.answer).to_have_text("First version")


def test_the_storage_of_release_38cfaf3_opens_whole(tab, shared):
    tab.page.goto(f"{shared.url}/web/any/icon.svg")  # the page's origin, without the page
    tab.expected.append("Content Security Policy")  # of the browser's own viewer
    tab.page.evaluate(WRITE_STORAGE, json.loads((RELEASE / "storage.json").read_text()))
    check_release_conversation(tab.open(shared.url))
    expect(tab.message).to_have_value("A draft")
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")
    tab.new_chat()
    seen = tab.request_seen()
    assert (seen["turns"][0], seen["sampling"]["temperature"]) == (["system", "Be brief."], 0.5)


def test_an_export_of_release_38cfaf3_opens_whole_and_only_once_and_only_if_it_is_stored(chat):
    exported = (RELEASE / "export.json").read_bytes()
    chat.page.evaluate("""() => {
        const {commit} = IDBTransaction.prototype;
        IDBTransaction.prototype.commit = function () { IDBTransaction.prototype.commit = commit; this.abort(); };
    }""")  # as a full disk does, once
    expect(chat.imported(exported)).to_contain_text("storage is full or closed. Nothing was imported.")
    expect(chat.conversations).to_have_count(0)

    expect(chat.imported(exported)).to_have_text("Imported 2 conversations.")
    check_release_conversation(chat)
    chat.ask("It has changed")
    expect(chat.imported(exported)).to_have_text("They are all here already.")

    elsewhere = exported.replace(b'"text": "Another chat"', b'"text": "Changed elsewhere"')
    expect(chat.imported(elsewhere)).to_have_text("Imported 1 conversation.")
    expect(chat.imported(elsewhere)).to_have_text("They are all here already.")
    expect(chat.conversations).to_have_count(3)

    chat.page.get_by_role("link", name="Pondering").click()
    chat.button("Edit").first.click()
    expect(chat.page.locator(".editor").get_by_role("img", name="dot.png")).to_be_visible()


def test_settings_belong_to_one_chat_unless_they_are_made_the_default(chat):
    chat.button("Settings").click()
    chat.dialog.get_by_label("Thinking").select_option(label="Off")
    chat.fill_dialog("Save", {"System prompt": "Only here."})
    seen = chat.request_seen()
    assert (seen["turns"][0], seen["effort"]) == (["system", "Only here."], "none")

    chat.new_chat()
    seen = chat.request_seen()
    assert (seen["turns"], seen["effort"]) == ([["user", "/request"]], None)
    chat.button("Settings").click()
    chat.dialog.get_by_label("Use as default").check()
    chat.dialog.get_by_label("Thinking").select_option(label="On, high effort")
    chat.fill_dialog("Save", {"System prompt": "Everywhere."})

    chat.new_chat()
    seen = chat.request_seen()
    assert (seen["turns"][0], seen["effort"]) == (["system", "Everywhere."], "high")


def test_a_tab_that_sends_leaves_the_edit_and_the_settings_of_another(chat, shared):
    chat.ask("One")
    other = Tab(chat.page.context.new_page()).open(chat.page.url)
    other.button("Edit").click()
    other.page.get_by_label("Edited message").fill("Half an edit")
    chat.send("Two[[tabs]] and more")
    expect(chat.answer).to_have_text("Two")
    other.button("Settings").click()
    other.fill_dialog("Save", {"System prompt": "From the other tab."})
    shared.open_gate("tabs")
    expect(other.answer).to_have_text("Two and more")
    expect(other.page.get_by_label("Edited message")).to_have_value("Half an edit")

    chat.expected.append("status of 400")
    chat.send("/refuse this")
    expect(chat.alert).to_contain_text("The request was refused")
    turns = chat.request_seen()["turns"]
    assert [text for _, text in turns] == [
        "From the other tab.",
        "One",
        "One",
        "Two[[tabs]] and more",
        "Two and more",
        "/request",
    ]
    expect(other.replies).to_have_count(3)
    expect(other.page.locator(".versions")).to_have_count(0)
    assert other.complaints == []


def test_versions_are_remembered_and_search_opens_the_one_that_matches(chat):
    def edit(index, text):
        chat.button("Edit").nth(index).click()
        chat.page.get_by_label("Edited message").fill(text)
        chat.page.keyboard.press("Enter")
        expect(chat.replies.nth(index)).to_contain_text("first · mimic")

    chat.ask("Start")
    chat.ask("Filler\n\n" * 40 + "A striped zebra (c++) grazes" + "\n\nFiller" * 40)
    edit(1, "Later")
    chat.button("Previous version").click()
    edit(0, "Another start")
    chat.button("Previous version").click()
    expect(chat.answer).to_contain_text("zebra")
    chat.button("Next version").first.click()
    expect(chat.answer).to_have_text("Another start")

    search = chat.page.get_by_label("Search the conversations")
    search.fill("zebra giraffe")
    expect(chat.conversations).to_have_count(0)
    search.fill("(C++) striped")
    expect(chat.conversations.locator("mark")).to_have_text(["striped", "(c++)"])
    chat.conversations.click()
    expect(chat.answer).to_contain_text("zebra")
    place = "[...CSS.highlights.get('found')].map((range) => [`${range}`, range.getBoundingClientRect().top])"
    ((word, top),) = chat.page.evaluate(place)
    assert word == "striped" and 50 < top < 500
