"""As much of an xterm as curses and the real client use, to tell what a person would see."""

import re
import unicodedata

TOKEN = re.compile(r"\x1b\[([0-9;:?<>= ]*)([@-~])|(\x1b[\]_P].*?(?:\x07|\x1b\\)|\x1b\(?.|.)", re.DOTALL)


def cells(character):
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


class Screen:
    def __init__(self, height, width):
        self.height, self.width = height, width
        self.grid = [self.blank_row() for _ in range(height)]
        self.y = self.x = 0
        self.top, self.bottom = 0, height - 1  # The rows that scroll.
        self.last = " "

    def after(self, output):
        """Obey the output, and return the rows."""
        for parameters, command, text in TOKEN.findall(output):
            if not command:
                self.put(text)
            elif re.fullmatch("[0-9;]*", parameters):
                self.obey(command, *(int(number or 0) for number in parameters.split(";")[:2]))
        return ["".join(row).rstrip() for row in self.grid]

    def blank_row(self):
        return [" "] * self.width

    def put(self, text):
        if text == "\r":
            self.x = 0
        elif text == "\n" and self.y == self.bottom:
            self.scroll(self.top, 1)
        elif text == "\n":
            self.move(self.y + 1, self.x)
        elif text == "\x1bM" and self.y == self.top:
            self.scroll(self.top, -1)
        elif text == "\x1bM":
            self.move(self.y - 1, self.x)
        elif text == "\b":
            self.move(self.y, self.x - 1)
        elif text == "\t":
            self.move(self.y, self.x // 8 * 8 + 8)
        elif text[0] >= " ":
            self.draw(text)

    def draw(self, character):
        count = cells(character)
        if not count:
            self.grid[self.y][self.x - 1] += character
            return
        if self.x + count > self.width:
            self.put("\r")
            self.put("\n")
        self.grid[self.y][self.x : self.x + count] = [character, ""][:count]
        self.x += count
        self.last = character

    def move(self, y, x):
        self.y = max(min(y, self.height - 1), 0)
        self.x = max(min(x, self.width - 1), 0)

    def scroll(self, top, count):
        """Move the rows from `top` down to the region's end: up, or down for a negative count."""
        leaving, entering = (top, self.bottom) if count > 0 else (self.bottom, top)
        for _ in range(abs(count)):
            del self.grid[leaving]
            self.grid.insert(entering, self.blank_row())

    def splice(self, start, end, blanks):
        """Replace some cells of the cursor's row by blank ones."""
        row = self.grid[self.y]
        self.grid[self.y] = (row[:start] + [" "] * blanks + row[end:] + self.blank_row())[: self.width]

    def obey(self, command, first, second=0):
        y, x, count = self.y, self.x, first or 1
        moves = {"A": (y - count, x), "B": (y + count, x), "C": (y, x + count), "D": (y, x - count)}
        moves.update(G=(y, count - 1), d=(count - 1, x), H=(count - 1, second - 1), Z=(y, (x - 1) // 8 * 8))
        scrolls = {"S": (self.top, count), "T": (self.top, -count), "M": (y, count), "L": (y, -count)}
        splices = {"X": (x, x + count, count), "P": (x, x + count, 0), "@": (x, x, count)}
        splices["K"] = (0, x + 1, x + 1) if first else (x, self.width, 0)
        if command in moves:
            self.move(*moves[command])
        elif command in scrolls:
            self.scroll(*scrolls[command])
        elif command in splices:
            self.splice(*splices[command])
        elif command == "J":
            self.splice(x, self.width, 0)
            for row in range(0 if first else y + 1, self.height):
                self.grid[row] = self.blank_row()
        elif command == "b":
            for _ in range(count):
                self.draw(self.last)
        elif command == "r":
            self.top, self.bottom = count - 1, (second or self.height) - 1
            self.move(0, 0)
