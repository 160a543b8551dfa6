package card

import (
	"cmp"
	"slices"
)

// suspect is a process of a container that is past its memory limit.
type suspect struct {
	Process
	// growth is what it has taken since the container last fitted.
	growth uint64
}

// selectVictims returns the processes that must go for the rest to fit the limit. fitted is the
// container's last list that did fit. Those whose growth passed the limit go first, so that a
// newcomer's mistake does not end an established process.
func selectVictims(processes, fitted []Process, limit uint64) (victims []Process) {
	var suspects []suspect
	for _, p := range processes {
		s := suspect{Process: p, growth: p.Bytes}
		if i := slices.IndexFunc(fitted, func(was Process) bool { return was.Handle == p.Handle }); i >= 0 {
			s.growth -= min(fitted[i].Bytes, p.Bytes)
		}
		suspects = append(suspects, s)
	}
	for used := sumBytes(processes); used > limit; {
		victim := slices.MaxFunc(suspects, func(a, b suspect) int { return compareBlame(a, b, used-limit) })
		suspects = slices.DeleteFunc(suspects, func(s suspect) bool { return s.Handle == victim.Handle })
		victims, used = append(victims, victim.Process), used-victim.Bytes
	}
	return victims
}

// compareBlame ranks two processes by how much of the excess their growth explains. If each explains all
// of it, the one that is newer to its memory is more to blame. Of two equals it is the younger.
func compareBlame(a, b suspect, excess uint64) int {
	blame := cmp.Compare(min(a.growth, excess), min(b.growth, excess))
	if a.growth >= excess && b.growth >= excess {
		blame = cmp.Compare(float64(a.growth)/float64(a.Bytes), float64(b.growth)/float64(b.Bytes))
	} else if blame == 0 {
		blame = cmp.Compare(a.Bytes, b.Bytes)
	}
	return cmp.Or(blame, cmp.Compare(a.Handle.Started(), b.Handle.Started()), cmp.Compare(a.PID, b.PID))
}
