"""Replies that give an answer, and replies that only seem to. The cases are model-written."""

import os
import signal
import threading
import time

import pytest

from k3train import check_answer
from k3train.posttrain.environments import algebra

# An answer, replies that give it, and replies that do not.
CASES = [
    ("54", ["6 x 9 = 54\n#### 54\nCheck: 54 / 6 = 9.", "So #### 54", "####\n54", "#### 54 jars, in 6 boxes"], []),
    ("9", [], ["#### 54\nCheck: 54 / 6 = 9.", r"\boxed{54}, since 54 / 6 = 9", "<answer>54</answer> 9"]),
    (
        "12",
        ["#### Step 1\nAdd 5 and 7.\n#### 2. Result\nWe get 12.", "<answer>12</answer> after 3 tries"],
        ["#### 1\n12"],
    ),
    (
        "Six times 7\n#### 42",
        ["42", "It is 42.", r"\boxed{x = 42}", "**42**", "42.0", "４２", "x = 42"],
        ["7", "4²", "4 2", "420"],
    ),
    ("42", ["The answer is 42, as 6 x 7 shows.", "Final answer: 42\nThat took 3 steps.", "It is 42, not 41."], []),
    (
        "42",
        ["Answer: 40 + 1 = 41. One more makes 42.", "答案是42个。", "共有42个"],
        ["It is not 42.", "41 or 42", "-42"],
    ),
    (
        "42",
        [r"Put it in \boxed{}. It is 42."],
        [r"\boxed{41} or \boxed{42}", r"\boxed{42", "42x", "", "<think>42</think>"],
    ),
    (
        "18",
        [r"\boxed{18 \text{ dollars}}", r"\$18", "$18.00", "She pays $9 and gets $18 back.", "18 eggs a day"],
        ["$1.80"],
    ),
    ("1,200", ["1200", r"1{,}200", r"1,\!200", "1 200", "1.2e3", r"1.2 \times 10^3", "1.2 thousand"], ["1.200", "200"]),
    (
        "5",
        ["$x=5$", "5 cm", "5cm", r"5^\circ", "5°", "It is 5 (five)."],
        ["5 million", "It is 5 million.", "5!", "0.5", "2.5"],
    ),
    ("x=5", ["5", r"\boxed{5}", "x = 5"], ["y = 5", "6"]),
    ("7", ["7 m^2", "The area is 7 m².", r"7 \text{ m}^2", "14/2"], [r"It is $2\frac{1}{3}$.", "2 1/3", "2^7", "1/7"]),
    (
        "2",
        [],
        ["7 m^2", "The area is 7 m^2.", r"\sqrt{2}", r"It is $\sqrt{2}$.", "It is √2", "x^2", "2m", r"2\pi", "1/2"],
    ),
    ("3", ["3%", "the 3rd"], ["2^3", "So we get 2^3.", "x_3", "2**3"]),
    ("8", ["2^3", "2³", "2**3"], ["2*3"]),
    (r"1\frac{1}{2}", ["1.5", "3/2", "1 1/2", "1½", r"\boxed{\dfrac32}"], ["5.5", "11/2", "0.5"]),
    (r"\frac{1}{3}", ["0.333333", "2/6", r"It is \(\frac13\)."], ["0.33", "3", "1"]),
    ("0.0000001", ["1e-7", r"10^{-7}", r"\frac{1}{10^7}"], ["0", "0.0000002", r"2 \times 10^{-7}"]),
    ("123456789012345678901", ["123456789012345678901"], ["123456789012345678902"]),
    (r"50\%", ["50", "0.5", "50 percent", r"\frac12"], ["5%", "0.5%"]),
    ("-3", ["−3", "It fell to -3 degrees.", r"\boxed{- 3}"], ["3", "- 3 apples\n- 4 pears"]),
    ("x^2", ["x^{2}", "x²", r"It is $x \cdot x$."], ["x^3", "2", "y^2"]),
    ("x+1", ["1+x", r"\boxed{1 + x}", "So it is $x + 1$."], ["x-1", "1"]),
    (r"2\sqrt{2}", [r"2\sqrt2", r"\sqrt{8}", "2√2", "2*sqrt(2)"], ["2", "2.8", r"\sqrt{2}"]),
    (r"\frac{\pi}{2}", [r"\pi/2", "π/2", "pi/2", r"The angle is $\frac{\pi}{2}$ radians."], ["2", r"\pi", "1.57"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"(3, \pi/2)", r"It is $(3,\frac{\pi}{2})$."], [r"(\pi/2, 3)", "3"]),
    ("[0, 1)", [r"\boxed{[0,1)}", r"0 \le x < 1"], ["[0, 1]", "(0, 1)"]),
    ("-2, 1", ["1, -2", r"\boxed{1} and \boxed{-2}", r"\{1, -2\}", "The roots are 1 and -2."], ["1", "-2, 1, 3"]),
    (
        r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
        [r"\boxed{\begin{bmatrix}1\\2\end{bmatrix}}"],
        [r"\boxed{\begin{pmatrix}2\\1\end{pmatrix}}"],
    ),
    (
        r"\text{(C)}",
        ["C", "(C)", r"\boxed{\textbf{(C)}\ 42}", "The answer is C.", "C) 42", "Option C"],
        ["B", "B or C", "(C) or (D)"],
    ),
    ("42", [r"\boxed{\textbf{(C) } 42}"], []),
    ("9 (apples)", ["9", "There are 9 apples."], ["8 apples"]),
    (r"5 \text{ cm}", ["5", "5 centimeters"], ["5 m", "It is 5 km."]),
    (
        "stop",
        ["Stop.", r"\boxed{\text{stop}}", "The answer is **stop**."],
        ["pots", r"\boxed{pots}", "stop or go", "not stop"],
    ),
    ("4:30 p.m.", ["4:30 pm", r"\boxed{4:30}"], ["4:30 am", "2:15", "30"]),
    ("52_8", ["52_{8}", "52"], ["52_9"]),
    ("42", ["\\boxed{42}\n#### 3 ways to check it\nDone.", "\\boxed{42}\n#### Done"], []),
    ("Apollo 11", ["apollo 11"], ["11", "Gemini 11"]),
    (["neon", "argon"], ["Argon"], ["helium"]),
    (27.0, ["27"], ["270"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES, ids=[f"{n}-{case[0]}" for n, case in enumerate(CASES)])
def test_right_replies_pass_and_wrong_ones_fail(answer, right, wrong):
    assert [reply for reply in right + wrong if check_answer(reply, answer) is True] == right


@pytest.mark.parametrize("reply", ["9^{9^{9^9}}", "(10^9)!", r"(x+y+z+1)^{9999}"])
def test_a_reply_that_would_take_for_ever_is_wrong_within_the_limit(reply, monkeypatch):
    monkeypatch.setattr(algebra, "SECONDS", 0.5)
    verdicts = []
    thread = threading.Thread(
        target=lambda: verdicts.append(check_answer(rf"\boxed{{{reply}}}", "x + 7.5")), daemon=True
    )
    thread.start()
    thread.join(120)
    monkeypatch.undo()
    assert verdicts == [False] and check_answer(f"x + {len(reply)}", f"{len(reply)} + x")


def test_a_verdict_outlasts_a_jobs_signals_and_a_killed_process():
    assert check_answer("a + 100", "100 + a")
    for count, number in enumerate((signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL)):
        os.kill(algebra._comparer._process.pid, number)
        time.sleep(0.05)
        assert check_answer(f"a + {count}", f"{count} + a")


def test_a_reply_is_never_run(tmp_path):
    code = f"__import__('os').mkdir('{tmp_path}/made')"
    assert not any(
        check_answer(reply, "1") for reply in (code, rf"\boxed{{{code}}}", rf"\boxed{{\{{\text{{{code}}}\}}}}")
    )
    assert not list(tmp_path.iterdir())


def test_what_is_no_answer_is_refused():
    for reply, answer in [(None, "1"), ("1", None), ("1", [{"a": 1}])]:
        with pytest.raises(ValueError, match="check_answer needs"):
            check_answer(reply, answer)
