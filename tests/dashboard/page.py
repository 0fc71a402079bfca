"""The dashboard as a test uses it."""

from playwright.sync_api import expect

from .. import wire
from ..process import eventually

MARKUP = '<img src=x onerror="document.title=1">'

expect.set_options(timeout=15_000)


class Dashboard:
    def __init__(self, page):
        self.page = page
        self.notices, self.dialog = page.locator("#notices p"), page.locator("dialog")
        self.bodies, self.names = page.locator(".message pre"), page.locator("tbody a")

    def part(self, name):
        return self.page.locator(f"[data-part={name}]:visible").first

    def says(self, name, text):
        expect(self.part(name)).to_have_text(text)

    def announces(self, text):
        expect(self.notices).to_have_text([text])

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).first.click()

    def answer(self, name):
        self.dialog.get_by_role("button", name=name).click()

    def tab(self, name):
        self.page.get_by_role("radio", name=name).click()

    def field(self, label):
        return self.page.get_by_label(label).locator("visible=true")

    def open(self, label):
        self.page.locator("tbody").get_by_label(label, exact=True).click()

    def publish(self, text):
        self.page.locator("textarea").fill(text)
        self.press("Publish")

    def poll(self):
        """Have it look at the daemon now, as it does when its tab comes to the front."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def hold(self, pattern):
        """Keeps the next such request waiting. Returns what lets it go, once it has been made."""
        held = []
        self.page.route(pattern, lambda route: held.append(route), times=1)

        def release():
            eventually(lambda: self.page.wait_for_timeout(1) or held)[0].continue_()

        return release

    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def kill(daemon, bodies, topic="t", channel="c"):
    """Make dead letters of these."""
    daemon.create(topic, channel)
    daemon.ok(f"POST /channel/config?topic={topic}&channel={channel}&max_attempts=1")
    daemon.publish(bodies, topic)
    consumer = daemon.consumer(topic, channel)
    consumer.send(wire.req([consumer.ask() for _ in bodies]))
    consumer.socket.close()
    eventually(lambda: daemon.channel(channel, topic)["dead_count"] == len(bodies))
