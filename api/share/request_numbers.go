package share

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

// maxNumberLength bounds the work that a number can cause.
const maxNumberLength = 64

var (
	wholeCard  = Fraction{num: 1, den: 1}
	onePercent = Fraction{num: 1, den: 100}

	gpuSyntax = regexp.MustCompile(`^(\d+\.?\d*|\.\d+) ?(%|/ ?(\d+))?$`)
	// Kubernetes' own parser takes minutes over an exponent of nine digits.
	quantitySyntax = regexp.MustCompile(`^\+?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,2})?$`)
)

// ParseQuantity reads a Kubernetes quantity that is not negative. Unlike
// resource.ParseQuantity, it answers at once whatever the text is.
func ParseQuantity(text string) (resource.Quantity, error) {
	text = strings.TrimSpace(text)
	if len(text) > maxNumberLength || !quantitySyntax.MatchString(text) {
		return resource.Quantity{}, errors.New("write a quantity that is not negative, such as 500m, 2 or 8Gi")
	}
	return resource.ParseQuantity(text)
}

// parseGPU returns the part of each card and, where the text counts whole cards, their number.
func parseGPU(text string) (part Fraction, whole int64, err error) {
	value, plain := parseRatio(strings.TrimSpace(text))
	switch {
	case value == nil:
		return Fraction{}, 0, errors.New(`write a part of a card as "0.25", "25%" or "1/4", or a number of whole cards`)
	case value.Sign() == 0:
		return Fraction{}, 0, nil
	case plain && value.IsInt() && value.Cmp(big.NewRat(MaxCards, 1)) > 0:
		return Fraction{}, 0, fmt.Errorf("write at most %d cards", MaxCards)
	case plain && value.IsInt():
		return wholeCard, value.Num().Int64(), nil
	case value.Cmp(big.NewRat(1, 1)) > 0:
		return Fraction{}, 0, fmt.Errorf("write a part of one card or a whole number; for a part of each of several cards, add %s", ResourceCards)
	}
	num, den := value.Num(), value.Denom()
	if finest := big.NewInt(maxDenominator); den.Cmp(finest) > 0 {
		// A float that a program printed, such as 0.3333333333333333, loses less than a KiB.
		num, den = new(big.Int).Quo(new(big.Int).Mul(num, finest), den), finest
	}
	part, err = NewFraction(num.Int64(), den.Int64())
	if err == nil && onePercent.Exceeds(part) {
		return Fraction{}, 0, fmt.Errorf("write at least 1%% of a card; for less, ask for %s alone", ResourceMemory)
	}
	return part, 0, err
}

// parseRatio reads a decimal, a percentage or a ratio, and reports whether it
// was the first. It returns nil for anything else.
func parseRatio(text string) (value *big.Rat, plain bool) {
	if len(text) > maxNumberLength {
		return nil, false
	}
	match := gpuSyntax.FindStringSubmatch(text)
	if match == nil {
		return nil, false
	}
	divisor := "1"
	if match[2] == "%" {
		divisor = "100"
	} else if match[3] != "" {
		divisor = match[3]
	}
	above, aboveOK := new(big.Rat).SetString(match[1])
	below, belowOK := new(big.Rat).SetString(divisor)
	if !aboveOK || !belowOK || below.Sign() == 0 {
		return nil, false
	}
	return above.Quo(above, below), match[2] == ""
}

// parseMemory returns whole MiB, rounded up.
func parseMemory(text string) (int64, error) {
	q, err := ParseQuantity(text)
	switch {
	case err != nil || q.IsZero():
		return 0, errors.New("write a size of at least 1Mi with its unit, such as 8Gi or 8192Mi")
	case q.CmpInt64(MiB) < 0:
		return 0, errors.New("this is under 1Mi, as a number with no unit counts bytes: write the unit, such as 8Gi or 8192Mi")
	case q.CmpInt64(maxMemoryMiB*MiB/2) > 0:
		return 0, errors.New("this is more than any card holds: write a size such as 8Gi")
	}
	return divideUp(q.Value(), MiB), nil
}

// parseWhole reads a quantity, as the API server writes 1000 as "1k".
func parseWhole(text string) (int64, bool) {
	q, err := ParseQuantity(text)
	if err != nil || q.CmpInt64(maxDenominator) > 0 || q.CmpInt64(q.Value()) != 0 {
		return 0, false
	}
	return q.Value(), true
}

func divideUp(n, by int64) int64 { return (n + by - 1) / by }
