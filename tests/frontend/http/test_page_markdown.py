"""The page's Markdown, in a real browser and with no server."""

import json
import random
from html import escape
from importlib.resources import files

import pytest
from markdown_it import MarkdownIt

from tests.browser import CHROMIUM, Browser

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the page's tests need `chromium` on PATH")

SOURCES = ("elements.js", "inline.js", "blocks.js", "markdown.js")

HARNESS = """
function render(pieces, ended) {
  const element = document.createElement("div");
  const view = new MarkdownView(element);
  for (const piece of pieces) {
    view.write(piece);
    view.draw();
  }
  if (ended) view.end();
  return element;
}

// Its tags, with the attributes that carry meaning. `shift` is added to each heading's level.
function outline(node, shift) {
  if (node.nodeType === Node.TEXT_NODE) return new Option(node.data).innerHTML;
  const inner = Array.from(node.childNodes, (child) => outline(child, shift)).join("");
  const tag = node.localName.replace(/\\d/, (level) => Math.min(6, +level + shift));
  if (["span", "div", "body"].includes(tag)) return inner;
  const align = node.cellIndex >= 0 && (node.className || node.style.textAlign.replace("left", ""));
  const detail = node.href || (node.start > 1 && node.start) || align;
  return `<${tag}${detail ? ` ${detail}` : ""}>${inner}</${tag}>`;
}
"""

AS_COMMONMARK = {
    "paragraphs": "One line,\nand the next.\n\n\nAnother paragraph.\n",
    "headings": "# One\ntext\n## Two ##\n### C#\n###### Six\n#hashtag\n\nSet\n===\n\nOff\n---\n",
    "emphasis": "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k*** (**l**), **A**cronym.",
    "no emphasis": "a * b * c, snake_case_name, ~5 to ~9, **open, \\*escaped\\*, ****",
    "inline code": "`a*b*c` and `` a`b `` and `<b>` and `[x](y)`, **`bold`**, a lone ` tick",
    "links": '[a *b*](https://x.test/a_(b) "t"), <mailto:a@x.test>, [1], [a [2] b](http://x.test)',
    "lists": "Steps:\n1. One\n2. Two\n   - a\n     - deep\n   - b\n3. Three\n\nEnd\n\n* x\n* y",
    "loose lists": "3. **Three**\n\n   More of it.\n\n4. Four\n\n    - by four\n\t- by a tab\n",
    "fenced code": "```python\ndef f():\n\n    # *no* <b>\n\treturn 1\n```\n~~~\n```\n~~~\nAfter",
    "a fence in a fence": "````md\n```js\nx\n```\n````",
    "code in a list": "1. Run:\n   ```sh\n   if a:\n       b\n\n   - c\n   ```\n2. Done",
    "indented code": "Code:\n\n    def f():\n\n        # pass\n\nAfter",
    "quotes": "> One\n> two\n>\n> - a\n> - b\n>\n> > inner\n\n> ```\n> x\n> ```",
    "rules": "a\n\n---\n\n* * *\n___\n- b\n- - -",
    "tables": "Text\n| A | B | C |\n|:--|:-:|--:|\n| `a\\|b` | **2** | |\n| x | y | z |\n\nAfter",
    "a table with no edges": "A | B\n--- | ---\n1 | 2\n\nnot | one",
    "windows line ends": "# A\r\n\r\n- b\r\n- c\r\n",
}

AS_MODELS_MEAN_IT = {
    "1. a\n  - b": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li></ol>",
    "- a\n**Cons:**": "<ul><li><p>a</p></li></ul><p><strong>Cons:</strong></p>",
    "- a\n  ```\nx\n  ```": "<ul><li><p>a</p><pre><code>x</code></pre></li></ul>",
    "42.": "<p>42.</p>",
    "2*3*4, x**2 + y**2": "<p>2*3*4, x**2 + y**2</p>",
    r"\(a_{i} + \hat{b}_{j} c}_{k}\)": r"<p>\(a_{i} + \hat{b}_{j} c}_{k}\)</p>",
    "**注意：**这是": "<p><strong>注意：</strong>这是</p>",  # noqa: RUF001
    "(http://x.test/a_b_).": "<p>(<a http://x.test/a_b>http://x.test/a_b</a>_).</p>",
    "[http://x.test](http://y.test)": "<p><a http://y.test/>http://x.test</a></p>",
    "![cat](http://x.test/c.png)": "<p><a http://x.test/c.png>cat</a></p>",
    "|`a|b`<br>c|\n|-|": "<table><thead><tr><th><code>a|b</code>\nc</th></tr></thead>"
    "<tbody></tbody></table>",
}

HALF_WRITTEN = {
    "a **bo": "<p>a <strong>bo</strong></p>",
    "a **bold*": "<p>a <strong>bold</strong></p>",
    "run `ls *": "<p>run <code>ls </code></p>",
    "see [this](https://x.te": "<p>see this</p>",
    "a\n-": "<p>a</p>",
    "```py\n  x\n``": "<pre><code>  x</code></pre>",
    "| A | B |\n|--": "<table><thead><tr><th>A</th><th>B</th></tr></thead><tbody></tbody></table>",
}


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    folder = files("engine_core.frontend.http") / "static"
    script = "\n".join([*((folder / name).read_text("utf-8") for name in SOURCES), HARNESS])
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        browser.open("about:blank")
        browser.evaluate(script)
        yield browser


def shown(tab, *pieces, ended=True):
    return tab.evaluate(f"outline(render({json.dumps(pieces)}, {json.dumps(ended)}), 0)")


def by_markdown_it(tab, text):
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    tokens = parser.parse(text)
    for token in tokens:
        token.hidden = False  # the paragraphs of a tight list
        token.block = False  # or line breaks are written between the tags
        if token.type in ("fence", "code_block"):
            token.content = token.content.removesuffix("\n")
    html = parser.renderer.render(tokens, parser.options, {}).replace("</pre>\n", "</pre>")
    parsed = f"new DOMParser().parseFromString({json.dumps(html)}, 'text/html').body"
    return tab.evaluate(f"outline({parsed}, 2)")


@pytest.mark.parametrize("text", AS_COMMONMARK.values(), ids=AS_COMMONMARK)
def test_it_agrees_with_markdown_it(tab, text):
    assert shown(tab, text) == shown(tab, *text) == by_markdown_it(tab, text)


def test_it_reads_what_models_mean_where_commonmark_does_not(tab):
    assert {text: shown(tab, text) for text in AS_MODELS_MEAN_IT} == AS_MODELS_MEAN_IT


def test_a_half_written_line_is_shown_as_it_will_be(tab):
    assert {text: shown(tab, *text, ended=False) for text in HALF_WRITTEN} == HALF_WRITTEN


def test_the_result_does_not_depend_on_the_pieces_and_loses_no_word(tab):
    marks = [*"*_`~[]()|>#-\\ \t\n\n\n", "**", "```", "\n- ", "\n1. ", "    ", "\n|-|\n", "\r\n"]
    generator = random.Random(0)
    for _ in range(150):
        pieces = generator.choices([*marks, *[" word "] * 6], k=40)
        whole = shown(tab, text := "".join(pieces))
        assert shown(tab, *pieces) == whole, text
        if "```" not in text and "~~~" not in text:  # a fence's language is not in the text
            assert whole.count("word") == text.count("word"), text


@pytest.mark.parametrize(
    "text",
    [
        "<b onclick=x>a</b> <!-- b --> &lt; <img src=x>",
        "[a](javascript:alert(1)) [b](JavaScript:x) <javascript:x> ![c](data:image/png;base64,AA)",
        "[a](/pause) [b](//x.test) [c](#d) [e](file:///f) [g](blob:h) [i](\x01javascript:x)",
    ],
)
def test_html_and_other_kinds_of_link_stay_text(tab, text):
    assert shown(tab, text) == f"<p>{escape(text, quote=False)}</p>"


def test_nesting_and_columns_are_bounded(tab):
    measure = """(element => [
      Math.max(...Array.from(element.querySelectorAll("*"), function depth(node) {
        return node ? 1 + depth(node.parentElement) : 0;
      })),
      element.querySelectorAll("th").length,
    ])"""
    for text in [
        "> " * 5000 + "a",
        "- " * 5000 + "a",
        "*a " * 5000 + "a* " * 5000,
        "[" * 5000 + "a" + "](http://x.test)" * 5000,
        "|a" * 5000 + "\n|-|",
    ]:
        depth, columns = tab.evaluate(f"{measure}(render([{json.dumps(text)}], true))")
        assert depth < 40 and columns <= 64


@pytest.mark.parametrize(
    ("opening", "piece"),
    [("", "- **a** b\n"), ("```\n", "x = 1\n"), ("|a|\n|-|\n", "| b |\n"), ("", "one line ")],
)
def test_the_text_that_is_read_again_grows_no_faster_than_the_reply(tab, opening, piece):
    count = """(pieces => {
      const { addLine } = Blocks.prototype;
      let read = 0;
      Blocks.prototype.addLine = function (line, ...rest) {
        read += line.length;
        addLine.call(this, line, ...rest);
      };
      render(pieces, true);
      Blocks.prototype.addLine = addLine;
      return read;
    })"""
    short, long = (
        tab.evaluate(f"{count}({json.dumps([opening, *[piece] * times])})") for times in (800, 3200)
    )
    assert long < 5 * short
