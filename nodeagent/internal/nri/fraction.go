package nri

import (
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"

	"github.com/gpuslice/gpuslice/api/share"
	"github.com/gpuslice/gpuslice/api/v1alpha1"
	"github.com/gpuslice/gpuslice/nodeagent/internal/podstore"
)

var (
	errOldFraction = errors.New("an earlier release of gpuslice sized its arguments for the whole card; create the pod again")
	errNoLimit     = errors.New("gpuslice: the driver took no memory limit, so the container would see the whole card and size itself past its share; " +
		"at its next start it is told a fraction of the whole card")

	number = regexp.MustCompile(`[0-9]+(\.[0-9]+)*`)
)

// fraction is the value of a container's GPUSLICE_MEMORY_FRACTION. The extender writes it before the container's
// level is certain, and the kubelet copies it into arguments and other variables before the runtime asks us.
type fraction string

func fractionOf(ctr *api.Container) fraction {
	for _, variable := range slices.Backward(ctr.Env) {
		if value, found := strings.CutPrefix(variable, share.MemoryFractionVariable+"="); found {
			return fraction(value)
		}
	}
	return ""
}

// distinct reports whether the number is long enough to be told from a user's own. Earlier releases wrote shorter ones.
func (f fraction) distinct() bool { return len(f) == share.FrameworkFractionLength }

func (f fraction) in(text string) bool {
	return slices.Contains(number.FindAllString(text, -1), string(f))
}

func (f fraction) replaceIn(text, by string) string {
	return number.ReplaceAllStringFunc(text, func(found string) string {
		if found == string(f) {
			return by
		}
		return found
	})
}

// copiedIn reports whether the number stands in the container's arguments, or in another variable.
func (f fraction) copiedIn(ctr *api.Container) bool {
	return slices.ContainsFunc(slices.Concat(ctr.Args, ctr.Env), func(text string) bool {
		return !strings.HasPrefix(text, share.MemoryFractionVariable+"=") && f.in(text)
	})
}

// canBeResized returns why a container cannot be told of a card that shows only its share, or nil.
func canBeResized(ctr *api.Container) error {
	if told := fractionOf(ctr); !told.distinct() && told != "1" && told.copiedIn(ctr) {
		return errOldFraction
	}
	return nil
}

// correctFraction tells a container the fraction for the levels that it really gets.
func (h *hooks) correctFraction(c podstore.Container, ctr *api.Container, gated bool, adjustment *api.ContainerAdjustment) {
	told := fractionOf(ctr)
	if told == "" {
		return
	}
	right := h.Fraction(c, func(level v1alpha1.MemoryLevel) bool {
		return level == v1alpha1.MemoryLevelGate && gated || level == v1alpha1.MemoryLevelDriver && !h.limitFailures.has(c)
	})
	if right == "" || right == string(told) {
		return
	}
	for _, variable := range ctr.Env {
		if name, value, _ := strings.Cut(variable, "="); name == share.MemoryFractionVariable {
			adjustment.AddEnv(name, right)
		} else if told.distinct() && told.in(value) {
			adjustment.AddEnv(name, told.replaceIn(value, right))
		}
	}
	if told.distinct() && slices.ContainsFunc(ctr.Args, told.in) {
		args := slices.Clone(ctr.Args)
		for i := range args {
			args[i] = told.replaceIn(args[i], right)
		}
		adjustment.UpdateArgs(args)
	}
}

// withoutLimit decides about a container for which the driver took no limit. It starts under the watchdog, unless
// it has been sized for a card that shows only its share: it would then take its neighbours' memory, and be killed.
func (h *hooks) withoutLimit(c podstore.Container, ctr *api.Container) error {
	told := fractionOf(ctr)
	named := slices.ContainsFunc(ctr.Args, func(arg string) bool { return strings.Contains(arg, share.MemoryFractionVariable) })
	if !told.distinct() || !named && !told.copiedIn(ctr) {
		return nil
	}
	h.limitFailures.begin(c, h.Pods.Snapshot())
	return errNoLimit
}
