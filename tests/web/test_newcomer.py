"""The README's way in, with a real model."""

from playwright.sync_api import expect

from tests.support.browsing import printed_link
from tests.support.models import SMOL


def test_the_printed_link_leads_to_the_cluster_and_a_chat(tab, own, smol_folder):
    up = own.start("muster", "up", SMOL, "--name", "here", "--context-length", 200)
    tab.open(printed_link(up))
    expect(tab.card("here")).to_contain_text(SMOL)
    tab.new_chat()
    expect(tab.ask("What is the capital of France? Answer in one sentence.")).not_to_be_empty()
    expect(tab.reply.get_by_role("list", name="About this reply")).to_contain_text("here · cpu")
