"""The English text on which a quantised export is compared to its source. It is model-written."""

PASSAGES = (
    (
        "The town grew up where the river could be crossed on foot in summer.",
        "For two centuries its people lived by trading wool, salt and timber with the coast.",
        "When the railway came, the barges stopped running, and many warehouses stood empty.",
        "Some were later turned into flats, and the largest is now a museum.",
        "Visitors can still see the marks on the bridge that show how high each flood rose.",
        "The worst of them came at night, after a week of rain had melted the snow in the hills.",
    ),
    (
        "Plants use the energy of sunlight to make sugar from water and carbon dioxide.",
        "Most of this work is done in the leaves, whose cells contain a green pigment.",
        "Oxygen is given off as a by-product, and nearly all animals depend on it.",
        "The rate rises with light and warmth, but only up to a point.",
        "On a hot, dry day a leaf closes its pores to save water, which also shuts out the air.",
        "Desert plants avoid this by collecting the gas at night and storing it as an acid.",
    ),
    (
        "She had meant to leave before dark, but the meeting ran late and she missed the last bus.",
        '"Is it far to the station?" she asked the man who was locking up the shop.',
        "He looked at her shoes, and then at the sky, and said that it was about three miles.",
        "She thanked him, turned up her collar and started to walk.",
        "After ten minutes a van slowed down beside her, and the window opened.",
        '"You had better get in," he said. "My wife would never forgive me if I let you get wet."',
    ),
    (
        "Before you change a program, make sure that you can run its tests and that they pass.",
        "Then write a new test that shows the problem, and watch it fail.",
        "Keep each change small, so that a mistake is easy to find and easy to undo.",
        "If the code is slow, measure it first, because the cause is rarely where you expect.",
        "Finally, ask a colleague to read what you wrote.",
        "A second reader will often notice a case that you forgot, such as an empty file.",
    ),
)
