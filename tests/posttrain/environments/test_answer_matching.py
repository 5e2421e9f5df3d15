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
        ["7 m^2", "The area is 7 m^2.", r"\sqrt{2}", r"It is $\sqrt{2}$.", "It is √2", "x^2", "2x", r"2\pi", "1/2"],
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
    (
        "579",
        ["123 + 456 = 579"],
        ["What is 123 + 456?", "I cannot compute 123 + 456.", r"\boxed{123 + 456}", "Is it 579?"],
    ),
    ("42", [], [r"\boxed{40 2}", r"\boxed{2x = 42}", r"\boxed{42 \text{ dozen}}", "42 and a half"]),
    ("42", [], ["The answer is 42 or maybe 41.", "The answer is 42 to 50.", r"\boxed{41} or maybe \boxed{42}"]),
    (
        "42",
        [],
        [
            "It cannot be 42.",
            "42 is not the answer.",
            "It is negative 42.",
            "The answer is ln 42.",
            "It is half of 42.",
        ],
    ),
    ("42", ["The answer is 41. Wait, that is wrong. It is 42."], ["The answer is 42. Wait, that is wrong. It is 41."]),
    (
        "15",
        ["On day 3, 15 apples are left.", "3*5=<<3*5=15>>15 apples", "| Total | 15 |", '{"answer": 15, "sure": 0.9}'],
        [],
    ),
    (
        "10",
        [
            "She earned **$10** for 50 minutes.",
            "She makes 5 eggs * $2 = $10.",
            "The answer is 10 (3 + 7).",
            "It is 10 cm².",
            "It is 10g.",
        ],
        [],
    ),
    (r"60 \text{ km/h}", ["60 km/h", "60"], [r"\boxed{60 \text{ km/s}}", "60 km^2"]),
    ("12 April", ["12 april"], ["12 March", "12"]),
    (
        ["B", "4"],
        ["A. 3 is wrong. The answer is B.", "The correct option is B.", "Hm.\n\nB", "It is 4."],
        ["The answer is A because 2+2 is 4"],
    ),
    ("A", ["A. red"], ["A. red is wrong. The answer is B.", "A. B. C. D.", "(A) is incorrect."]),
    (r"3+2\mathrm{i}", ["2i + 3"], ["5"]),
    ("r - R", ["-R + r"], ["R - r"]),
    ("2023-01-05", ["2023-01-05"], ["2024-01-06"]),
    ("6.02e23", [r"\boxed{6.02\times10^{23}}"], [r"6.02\times10^{22}"]),
    (r"\frac13", [r"0.\overline{3}", r"33\frac13\%"], [r"0.\overline{30}"]),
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
