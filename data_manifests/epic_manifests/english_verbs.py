"""Detection of a leading English verb, which indicates that a label names an action."""

import re

_VERBS = frozenset(
    """add adjust aim align apply approach arrange assemble attach attack bake beat bend bite blend
    blow boil bounce break bring brush build burn butter carry carve catch change chase check chew
    choose chop clamp clap clean clear click climb clip close coat collect comb compress connect
    cook count cover crack crawl crush cut dance deliver detach dice dig dip disassemble discard
    disconnect dispense dissect divide do drag drain draw dress drill drink drive drop dry dump eat
    empty enter exit feed feel fetch fight fill filter find finish fit fix flatten flip flush fold
    follow form fry gather get give glue grab grasp grate grease grill grind grip groom hammer hand
    handle hang heat hit hold hug insert inspect install iron join jump kick knead kneel knock
    label lay lean leave let lick lie lift light load lock look loosen lower make mark mash measure
    melt mix mop mount move nod open operate pack paint pass pat peel pick pinch pipette place
    play plug point poke polish position pour prepare press pull pump punch push put raise reach
    read rear release remove repair replace rest retract retrieve return rinse rip roll rotate rub
    run sand saw scan scoop scrape scratch screw scrub seal search season select separate serve set
    sew shake sharpen shut sieve sift sit sleep slice slide smear smell sniff soak solder sort
    spill spin split spray spread sprinkle squeeze stab stack stand start steer stick stir stop
    store strain stretch strip suture swap sweep swim swing swipe switch take tap taste tear test
    throw thread tidy tie tighten tilt toss touch transfer trim turn twist type uncap uncover
    unfold unload unlock unpack unplug unroll unscrew untie untouch unwrap use vacuum wait walk wash
    watch water wave wear weigh weld wet whisk wipe wrap wring write zip""".split()  # noqa: SIM905
)
_INFLECTIONS = re.compile(r"(ing|es|s)$")


def starts_with_verb(text: str) -> bool:
    """Return whether the first word is a common verb, as in "cut", "Cuts" or "cuttingOnion"."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text)
    first_word = words[0].lower() if words else ""
    stem = _INFLECTIONS.sub("", first_word)
    return not _VERBS.isdisjoint(
        [first_word, stem, stem + "e", stem[:-1] if stem[-2:] == stem[-1:] * 2 else ""]
    )
