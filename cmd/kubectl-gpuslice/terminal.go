package main

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// escapeControls writes the characters that a terminal would obey as JSON escapes them. Line ends stay.
func escapeControls(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r != '\n' && (unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r)) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}

// plainError makes an error that may quote a file safe to print.
func plainError(err error) error {
	if err == nil || errors.Is(err, errFound) {
		return err
	}
	return errors.New(escapeControls(err.Error()))
}
