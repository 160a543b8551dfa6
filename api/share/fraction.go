package share

import (
	"fmt"
	"strconv"
	"strings"
)

// maxDenominator keeps a fraction of any memory size inside an int64.
const maxDenominator = 1_000_000_000

// Fraction is an exact part of a card, from 0 to 1. It is kept in lowest
// terms, so equal fractions compare equal. The zero value is 0.
type Fraction struct{ num, den int64 }

// NewFraction returns num/den, or an error if that is not between 0 and 1.
func NewFraction(num, den int64) (Fraction, error) {
	if den <= 0 || num < 0 || num > den {
		return Fraction{}, fmt.Errorf("%d/%d is not between 0 and 1", num, den)
	}
	if num == 0 {
		return Fraction{}, nil
	}
	a, b := num, den
	for b != 0 {
		a, b = b, a%b
	}
	if den/a > maxDenominator {
		return Fraction{}, fmt.Errorf("%d/%d is finer than one part in %d", num, den, maxDenominator)
	}
	return Fraction{num: num / a, den: den / a}, nil
}

// IsZero reports whether the fraction is 0.
func (f Fraction) IsZero() bool { return f.num == 0 }

// Of returns that part of n, rounded down.
func (f Fraction) Of(n int64) int64 {
	if f.IsZero() {
		return 0
	}
	return n/f.den*f.num + n%f.den*f.num/f.den
}

// Exceeds reports whether f is larger than g.
func (f Fraction) Exceeds(g Fraction) bool {
	return f.num*max(g.den, 1) > g.num*max(f.den, 1)
}

// String returns the fraction as in "1/4".
func (f Fraction) String() string { return fmt.Sprintf("%d/%d", f.num, max(f.den, 1)) }

func (f Fraction) percent() string {
	return strconv.FormatFloat(float64(f.Of(1000))/10, 'f', -1, 64) + "%"
}

// MarshalText writes the fraction as in "1/4".
func (f Fraction) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (f *Fraction) UnmarshalText(text []byte) error {
	above, below, _ := strings.Cut(string(text), "/")
	num, numErr := strconv.ParseInt(above, 10, 64)
	den, denErr := strconv.ParseInt(below, 10, 64)
	if numErr != nil || denErr != nil {
		return fmt.Errorf("%q is not a fraction such as 1/4", text)
	}
	var err error
	*f, err = NewFraction(num, den)
	return err
}
