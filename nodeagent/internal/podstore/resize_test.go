package podstore

import (
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuslice/gpuslice/api/share"
)

// resized returns a pod's next version, in which the extender has booked a target.
func resized(p *corev1.Pod, target int64, reason string) *corev1.Pod {
	a, _ := share.AllocationOf(p.Annotations)
	next := a.InForce(share.ResizeStatusOf(p)).Toward(map[string][]share.Grant{"c0": {{UUID: card, Use: mib(target)}}})
	p = p.DeepCopy()
	p.Annotations[share.AllocationAnnotation], _ = next.Encode()
	p.Status.Conditions = []corev1.PodCondition{share.ResizeStatus{Reason: reason}.Condition()}
	return p
}

func expectLimit(t *testing.T, store *Store, uid string, want int64) {
	t.Helper()
	if got := store.Snapshot().Pod(uid).Grant("c0", card).MemoryMiB; got != want {
		t.Errorf("pod %s has a limit of %d MiB, want %d", uid, got, want)
	}
}

func TestAResizeOutlastsEarlierRecordsAndTheAgent(t *testing.T) {
	created := pod("a", mib(300))
	store, grown := newStore(created), resized(created, 600, share.ResizeApplying)
	expect(t, admit(store, created), "")
	store.Observe(grown)
	store.Observe(created)
	expect(t, admit(store, created), "")
	expectLimit(t, store, "a", 600)

	file, next := filepath.Join(t.TempDir(), "checkpoint"), New()
	expect(t, store.Snapshot().Save(file), "")
	expect(t, next.Load(file), "")
	expectLimit(t, next, "a", 600)
}

func TestRoomThatIsGivenBackIsHeldUntilTheResizeIsDone(t *testing.T) {
	large, other := pod("a", mib(800)), pod("b", mib(500))
	store := newStore(large, other)
	expect(t, admit(store, large), "")
	store.Observe(resized(large, 500, share.ResizeInUse))
	expect(t, admit(store, other), "other pods hold 800")
	store.Observe(resized(large, 500, share.ResizeDone))
	expect(t, admit(store, other), "")
	expectLimit(t, store, "a", 500)
}

func TestAGrowthWaitsForAPodThatWasDeletedByForce(t *testing.T) {
	a, b := pod("a", mib(300)), pod("b", mib(600))
	store := newStore(a, b)
	expect(t, admit(store, a), "")
	expect(t, admit(store, b), "")
	store.Forget("b")
	store.Observe(resized(a, 600, share.ResizeApplying))
	expectLimit(t, store, "a", 300)
	store.Stopped("b", "b")
	expectLimit(t, store, "a", 600)
}
