"""Parses the HTML table with which a resource is displayed in a notebook."""

from html.parser import HTMLParser


class HtmlTable(HTMLParser):
    def __init__(self, displayed):
        super().__init__()
        self.rows = []
        self.feed(displayed._repr_html_())

    def handle_starttag(self, tag, attributes):
        assert tag in ("table", "tr", "th", "td")
        if tag == "tr":
            self.rows.append([])
        elif tag != "table":
            self.rows[-1].append("")

    def handle_data(self, text):
        self.rows[-1][-1] += text
